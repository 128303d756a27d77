#include <iostream>
#include <span>

#include <unistd.h>

#include "agent/agent.hpp"
#include "agent/guard.hpp"
#include "agent/keeper.hpp"
#include "agent/written_files.hpp"
#include "launchers/ray.hpp"
#include "launchers/slurm.hpp"
#include "launchers/ssh.hpp"
#include "launchers/ssh_tunnels.hpp"
#include "templates/template_process.hpp"

namespace
{
using namespace xdist;

constexpr const char* usage = "The kernel starts this program; it is not for use by hand.\n"
                              "  guard PARENT FOLDER [COMMAND...]   clean up after PARENT and COMMAND\n"
                              "  template PARENT COMMAND...         become a process that forks ranks\n"
                              "  keeper RANK                        be the parent of a forked rank\n"
                              "  local PARENT FOLDER ENDPOINT       serve a job on this machine\n"
                              "  slurm PORT [ADDRESS]               serve a job as a task of srun\n"
                              "  ray ENDPOINT NODE ADDRESS          serve a job as a task of Ray\n"
                              "  ssh NODE                           serve a job through standard input and output\n"
                              "  tunnels SOCKET PYTHON SSH HOST...  start that on each host, and join it to SOCKET\n";

/// Serves in a child of a guard, so that either one cleans up when the other is killed.
int serve_guarded(agent_settings settings, void (*prepare)(agent_settings&) = nullptr)
{
    guard watcher(settings.parent, settings.folder, true);
    settings.parent = ::getpid();
    const pid_t child = ::fork();
    if (child < 0)
    {
        throw_errno("cannot start the agent");
    }
    if (child > 0)
    {
        return watcher.watch(child);
    }
    int status = 0;
    try
    {
        if (prepare != nullptr)
        {
            prepare(settings);
        }
        agent(settings).serve();
    }
    catch (const std::exception& error)
    {
        std::cerr << fmt::format("the agent on {}: {}\n", settings.name, error.what());
        status = 1;
    }
    // The folder goes first. A process can take seconds to let go of its GPU, and the launcher may not wait that long.
    remove_job_folder(settings.folder);
    kill_descendants();
    return status;
}

int run(std::span<char*> words)
{
    const strings arguments(words.begin(), words.end());
    close_inherited_descriptors();
    raise_descriptor_limit();
    // The reader of our messages may be the very process that died.
    static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
    if (arguments.size() >= 3 && arguments[0] == "guard")
    {
        guard watcher(std::stoi(arguments[1]), arguments[2], false);
        const strings command(arguments.begin() + 3, arguments.end());
        return watcher.watch(command.empty() ? 0 : spawn(command, own_environment(), {0, 1, 2}));
    }
    if (arguments.size() >= 3 && arguments[0] == "template")
    {
        become_template(std::stoi(arguments[1]), &words[2]);
    }
    if (arguments.size() == 2 && arguments[0] == "keeper")
    {
        keep_rank(std::stoi(arguments[1]));
        return 0;
    }
    if (arguments.size() == 4 && arguments[0] == "local")
    {
        agent_settings settings;
        settings.parent = std::stoi(arguments[1]);
        settings.folder = arguments[2];
        settings.endpoint = arguments[3];
        settings.name = host_name();
        return serve_guarded(settings);
    }
    if (arguments.size() == 4 && arguments[0] == "ray")
    {
        return serve_guarded(ray_agent_settings(arguments[1], std::stoi(arguments[2]), arguments[3]));
    }
    if (arguments.size() == 2 && arguments[0] == "ssh")
    {
        return serve_guarded(ssh_agent_settings(std::stoi(arguments[1])), connect_through_ssh);
    }
    if (arguments.size() >= 5 && arguments[0] == "tunnels")
    {
        run_tunnels({.socket = arguments[1], .python = arguments[2], .ssh = arguments[3]},
                    {arguments.begin() + 4, arguments.end()});
        return 0;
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
        return run({argv + 1, argv + argc});
    }
    catch (const std::exception& error)
    {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
