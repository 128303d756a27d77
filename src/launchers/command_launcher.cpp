#include "launchers/command_launcher.hpp"

#include <csignal>

#include <unistd.h>

#include "limits.hpp"

namespace xdist
{
command_launcher::~command_launcher()
{
    if (m_pid != 0)
    {
        send_signal(SIGTERM);
        wait_for(m_pid);
    }
}

void command_launcher::run(const strings& command, const environment& variables, std::string_view input)
{
    const auto to_command = make_socket_pair();
    write_all(to_command.ours.get(), input, "cannot pass the keys to the agents");
    auto from_command = make_output_pipe();
    m_pid = spawn(command, variables, {to_command.theirs.get(), from_command.theirs.get(), from_command.theirs.get()});
    m_pipe = std::move(from_command.ours);
}

void command_launcher::run_guarded(const start_settings& settings, const strings& command, const environment& variables,
                                   std::string_view input)
{
    strings guarded{settings.agent_program, "guard", std::to_string(::getpid()), settings.folder};
    guarded.insert(guarded.end(), command.begin(), command.end());
    run(guarded, variables, input);
}

void command_launcher::send_signal(int number)
{
    if (m_pid != 0)
    {
        ::kill(number == SIGKILL ? -m_pid : m_pid, number);
        ::kill(m_pid, SIGCONT);
    }
}

std::optional<launcher_exit> command_launcher::check()
{
    constexpr auto kept = 16 * limits::kib;
    read_waiting(m_pipe, m_output);
    keep_end(m_output, "", kept);
    // The closed pipe marks the end: ranks do not inherit it, and each process that does cleans up before exiting.
    if (m_pipe || m_pid == 0)
    {
        return std::nullopt;
    }
    return explain(wait_for(std::exchange(m_pid, 0)));
}
} // namespace xdist
