#include <iostream>

#include <unistd.h>

#include "agent/agent.hpp"
#include "agent/guard.hpp"
#include "launchers/slurm.hpp"

namespace
{
using namespace xdist;

constexpr const char* usage = "The kernel starts this program; it is not for use by hand.\n"
                              "  guard PARENT FOLDER [COMMAND...]   clean up after PARENT and COMMAND\n"
                              "  local PARENT FOLDER ENDPOINT       serve a job on this machine\n"
                              "  slurm PORT [ADDRESS]               serve a job as a task of srun\n";

/// Serves in a child of a guard, so that either one cleans up when the other is killed.
int serve_guarded(agent_settings settings)
{
    guard keeper(settings.parent, settings.folder);
    settings.parent = ::getpid();
    const pid_t child = ::fork();
    if (child < 0)
    {
        throw_errno("cannot start the agent");
    }
    if (child > 0)
    {
        return keeper.watch(child);
    }
    int status = 0;
    try
    {
        agent(settings).serve();
    }
    catch (const std::exception& error)
    {
        std::cerr << concat("the agent on ", settings.name, ": ", error.what(), '\n');
        status = 1;
    }
    // The folder goes first. A process can take seconds to let go of its GPU, and the launcher may not wait that long.
    remove_folder(settings.folder);
    kill_descendants();
    return status;
}

int run(const strings& arguments)
{
    close_inherited_descriptors();
    raise_descriptor_limit();
    // The reader of our messages may be the very process that died.
    static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
    if (arguments.size() >= 3 && arguments[0] == "guard")
    {
        guard keeper(std::stoi(arguments[1]), arguments[2]);
        const strings command(arguments.begin() + 3, arguments.end());
        return keeper.watch(command.empty() ? 0 : spawn(command, own_environment(), {0, 1, 2}));
    }
    if (arguments.size() == 4 && arguments[0] == "local")
    {
        return serve_guarded({.endpoint = arguments[3],
                              .credentials = "",
                              .node = 0,
                              .name = host_name(),
                              .folder = arguments[2],
                              .parent = std::stoi(arguments[1])});
    }
    if (arguments.size() >= 2 && arguments[0] == "slurm")
    {
        return serve_guarded(slurm_agent_settings({arguments.begin() + 1, arguments.end()}));
    }
    std::cerr << usage;
    return 2;
}
} // namespace

int main(int argc, char* argv[])
{
    try
    {
        return run(strings(argv + 1, argv + argc));
    }
    catch (const std::exception& error)
    {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
