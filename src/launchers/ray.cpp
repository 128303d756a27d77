#include "launchers/ray.hpp"

#include <algorithm>

#include "launchers/command_launcher.hpp"
#include "launchers/node_python.hpp"

namespace xdist
{
namespace
{
class ray_launcher final : public command_launcher
{
public:
    explicit ray_launcher(cell_options options) : m_options(std::move(options)) {}

    int node_count() const override { return m_options.nodes.value_or(1); }
    bool is_remote() const override { return true; }

    void start(const start_settings& settings, agent_listener& listener) override
    {
        const auto address = lookup(settings.variables, "XEUS_DISTRIBUTED_ADDRESS");
        const auto access = listener.listen_on_network(address);
        const int ranks = m_options.nprocs.value_or(0) * m_options.per_trial;
        const nlohmann::json wanted{{"cluster", m_options.ray},
                                    {"nodes", node_count()},
                                    {"ranks", ranks},
                                    {"gpus", gpus_wanted(ranks)},
                                    {"needs_gpus", m_options.init == "nccl" || m_options.gpus.has_value()},
                                    {"python", m_options.python},
                                    {"code", start_agent_code},
                                    {"address", address.value_or("")},
                                    {"port", access.port},
                                    {"credentials", access.credentials}};
        run_guarded(settings, {settings.notebook.python, "-P", settings.notebook.package + "/node/boot.py", "ray"},
                    settings.variables, wanted.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
    }

    std::string why_waiting() const override { return last_news().value("pending", ""); }

private:
    /// Null means all the GPUs of a node.
    nlohmann::json gpus_wanted(int ranks) const
    {
        if (const auto& chosen = m_options.gpus)
        {
            return chosen->empty() ? 0 : std::ranges::max(*chosen) + 1;
        }
        return ranks == 0 ? nlohmann::json() : nlohmann::json(ranks);
    }

    /// The driver's own lines are JSON objects, among whatever Ray prints.
    nlohmann::json last_news() const
    {
        auto news = nlohmann::json::object();
        for (const auto& line : split(output(), '\n'))
        {
            auto read = nlohmann::json::parse(line, nullptr, false);
            news = read.contains("news") ? std::move(read["news"]) : std::move(news);
        }
        return news;
    }

    launcher_exit explain(const exit_status& /*status*/) const override
    {
        const auto news = last_news();
        return {.cause =
                    news.contains("node")
                        ? explain_end_of_agent(news["node"], news["python"], news["code"], news.value("errors", ""))
                        : news.value("problem", "the connection to Ray ended: " + last_line(output())),
                .was_cancelled = false,
                .remarks = ""};
    }

    cell_options m_options;
};
} // namespace

std::unique_ptr<launcher> make_ray_launcher(const cell_options& options)
{
    return std::make_unique<ray_launcher>(options);
}

agent_settings ray_agent_settings(const std::string& endpoint, int node, const std::string& address)
{
    auto settings = settings_on_node(node);
    settings.endpoint = endpoint;
    settings.address = address;
    settings.credentials = read_credentials();
    return settings;
}
} // namespace xdist
