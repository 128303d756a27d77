#pragma once

#include <memory>
#include <optional>

#include "messages/agent_listener.hpp"
#include "options/cell_options.hpp"

namespace xdist
{
/// How a launcher's agents went away.
struct launcher_exit
{
    /// The error to show if nobody had asked the agents to end.
    std::string cause;
    /// Whether someone else, such as an administrator, ended the agents. Then `cause` holds even if we had asked too.
    bool was_cancelled = false;
    /// What the launcher printed, which can explain a killed rank.
    std::string remarks;
};

/// Starts one agent on each of a job's nodes, or says why not. The destructor ends the agents and waits for them.
class launcher
{
public:
    struct start_settings
    {
        std::string agent_program;
        /// The job's private folder on this machine.
        fs::path folder;
        environment variables;
        installation notebook;
    };

    launcher() = default;
    launcher(const launcher&) = delete;
    launcher& operator=(const launcher&) = delete;
    virtual ~launcher() = default;

    virtual int node_count() const = 0;
    /// Whether the agents may be on other machines, which share no memory or devices with this one, and can be lost.
    virtual bool is_remote() const = 0;

    /// Opens `listener`, and starts agents that connect to it. Throws on failure.
    virtual void start(const start_settings& settings, agent_listener& listener) = 0;
    /// Sends SIGTERM or SIGKILL, for agents that cannot be told to stop or do not obey.
    virtual void send_signal(int number) = 0;
    /// A descriptor that is readable when `check` has something to do.
    virtual int descriptor_to_watch() const = 0;
    /// Never blocks. Returns a value once, when the agents and all that they started are gone.
    virtual std::optional<launcher_exit> check() = 0;

    /// After `check`: why one node's agent is gone while the others still run, or empty.
    virtual std::string loss() const { return ""; }
    virtual void on_agents_present() {}
    /// Whether `send_signal` ends the ranks on the nodes, which could then not finish a save.
    virtual bool kills_ranks() const { return false; }

    /// What the user calls the node whose agent reports `own_name`.
    virtual std::string name_of(int /*node*/, const std::string& own_name) const { return own_name; }
    /// Why the agents have not come yet, if that is known. The call may take a second.
    virtual std::string why_waiting() const { return ""; }
    /// The notice for a node that has fewer CPUs than ranks.
    virtual std::string describe_cpu_shortage(const std::string& node, int cpus, int ranks) const
    {
        return fmt::format("{} has {} for {} ranks", node, counted(static_cast<std::size_t>(cpus), "CPU"), ranks);
    }
};

/// Whether the options ask for this machine alone, so that the ranks' devices are known before anything starts.
bool runs_here(const cell_options& options);
/// Starts nothing. Throws `usage_error` if the options cannot work with this launcher.
std::unique_ptr<launcher> choose_launcher(const cell_options& options, const environment& variables);
} // namespace xdist
