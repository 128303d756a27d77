#include "launchers/ssh.hpp"

#include <thread>

#include <unistd.h>

#include "errors.hpp"
#include "launchers/command_launcher.hpp"
#include "launchers/ssh_tunnels.hpp"
#include "platform/local_socket.hpp"
#include "platform/network.hpp"

namespace xdist
{
namespace
{
class ssh_launcher final : public command_launcher
{
public:
    ssh_launcher(std::string ssh, const cell_options& options)
        : m_ssh(std::move(ssh)), m_hosts(options.hosts), m_python(options.python)
    {
    }

    int node_count() const override { return static_cast<int>(m_hosts.size()); }
    bool is_remote() const override { return true; }

    void start(const start_settings& settings, agent_listener& listener) override
    {
        const auto socket = listener.listen_in(settings.folder).substr(std::string_view("ipc://").size());
        strings command{settings.agent_program, "tunnels", socket,
                        m_python.empty() ? settings.notebook.python : m_python, m_ssh};
        command.insert(command.end(), m_hosts.begin(), m_hosts.end());
        run_guarded(settings, command, settings.variables, "");
    }

    std::string loss() const override { return output().ends_with('\n') ? std::string(trim(output())) : ""; }

    std::string name_of(int node, const std::string& /*own_name*/) const override
    {
        return m_hosts.at(static_cast<std::size_t>(node));
    }

private:
    launcher_exit explain(const exit_status& /*status*/) const override
    {
        const std::string said(trim(output()));
        return {.cause = said.empty() ? "the connections to " + join(m_hosts, ", ") + " were closed" : said,
                .was_cancelled = false,
                .remarks = ""};
    }

    std::string m_ssh;
    strings m_hosts;
    std::string m_python;
};
} // namespace

std::unique_ptr<launcher> make_ssh_launcher(const cell_options& options, const environment& variables)
{
    const auto ssh = find_program("ssh", variables);
    if (!ssh)
    {
        throw usage_error("hosts= needs ssh, which is not on PATH");
    }
    return std::make_unique<ssh_launcher>(*ssh, options);
}

agent_settings ssh_agent_settings(int node)
{
    auto settings = settings_on_node(node);
    // The third word is the address at which ssh reached this machine. A forwarded port gives a useless address.
    const auto words = split(lookup(own_environment(), "SSH_CONNECTION").value_or(""), ' ');
    const bool is_usable = words.size() > 2 && !words[2].starts_with("127.") && !contains(words[2], ":");
    settings.address = is_usable ? words[2] : host_name();
    return settings;
}

void connect_through_ssh(agent_settings& settings)
{
    // ZeroMQ cannot talk through a pair of pipes, so it connects to a local socket, whose bytes a thread copies.
    const auto path = (settings.folder / "ssh").string();
    settings.endpoint = "ipc://" + path;
    write_all(STDOUT_FILENO, agent_has_begun, "cannot write to ssh");
    std::thread(
        [listener = listen_at(path)]
        {
            descriptor link;
            while (!link)
            {
                wait_readable(listener.get(), never);
                link = accept_own_user(listener);
            }
            const std::jthread downwards(pass_bytes, STDIN_FILENO, link.get());
            pass_bytes(link.get(), STDOUT_FILENO);
        })
        .detach();
}
} // namespace xdist
