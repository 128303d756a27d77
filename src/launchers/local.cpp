#include "launchers/local.hpp"

#include <unistd.h>

#include "launchers/command_launcher.hpp"
#include "platform/signals.hpp"

namespace xdist
{
namespace
{
class local_launcher final : public command_launcher
{
public:
    int node_count() const override { return 1; }
    bool is_remote() const override { return false; }

    void start(const start_settings& settings, agent_listener& listener) override
    {
        const auto endpoint = listener.listen_in(settings.folder);
        run({settings.agent_program, "local", std::to_string(::getpid()), settings.folder, endpoint},
            settings.variables, "");
    }

private:
    launcher_exit explain(const exit_status& status) const override
    {
        // The guard passes on the agent's signal as a shell would.
        const int signal = status.code > 128 ? status.code - 128 : status.signal;
        std::string cause(trim(output()));
        if (cause.empty())
        {
            cause = fmt::format("the agent that ran the ranks {}, and they ended with it",
                                signal == 0 ? "was told to end" : "died of " + signal_name(signal));
        }
        return {.cause = cause, .was_cancelled = false, .remarks = ""};
    }
};
} // namespace

std::unique_ptr<launcher> make_local_launcher()
{
    return std::make_unique<local_launcher>();
}
} // namespace xdist
