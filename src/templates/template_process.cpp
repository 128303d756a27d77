#include "templates/template_process.hpp"

#include <csignal>

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "platform/signals.hpp"
#include "templates/template_order.hpp"

namespace xdist
{
namespace
{
constexpr int listener_descriptor = 5;

/// Fails if the process is no child any more, and leaves `info.si_pid` at 0 while the child runs.
bool peek_at_child(pid_t child, siginfo_t& info)
{
    return ::waitid(P_PID, static_cast<id_t>(child), &info, WEXITED | WSTOPPED | WNOHANG | WNOWAIT) == 0;
}
} // namespace

template_process::template_process(const std::string& agent_program, const strings& command, environment variables,
                                   fs::path path, clock::duration life)
    : m_path(std::move(path))
{
    strings words{agent_program, "template", std::to_string(::getpid())};
    words.insert(words.end(), command.begin(), command.end());
    variables["XEUS_DISTRIBUTED_TEMPLATE"] = fmt::format("{} {}", life / 1ms, state_file().string());
    m_pid = spawn(words, variables, {listen_for_orders(m_path).get(), -1, -1}, leads::session);
}

template_process::~template_process()
{
    if (siginfo_t info{}; peek_at_child(m_pid, info))
    {
        ::kill(-m_pid, SIGKILL);
        wait_for(m_pid);
    }
    std::error_code ignored;
    fs::remove(m_path, ignored);
    fs::remove(state_file(), ignored);
}

bool template_process::can_serve() const
{
    siginfo_t info{};
    std::error_code ignored;
    return peek_at_child(m_pid, info) && info.si_pid == 0 && fs::exists(m_path, ignored);
}

template_process::state template_process::read_state() const
{
    const auto text = read_file(state_file());
    const auto end_of_word = text.find('\n');
    return end_of_word == std::string::npos
               ? state{.word = "starting", .obstacle = ""}
               : state{.word = text.substr(0, end_of_word), .obstacle = text.substr(end_of_word + 1)};
}

void become_template(pid_t parent, char* const* command)
{
    signal_when_parent_ends(SIGKILL);
    if (::getppid() != parent)
    {
        ::_exit(1);
    }
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    // Descriptors 3 and 4 are held for a rank's stacks and messages. Writing to them in the template fails.
    ::dup2(STDIN_FILENO, listener_descriptor);
    const int unwritable = ::open("/dev/null", O_RDONLY);
    ::dup2(unwritable, 4);
    ::dup2(STDOUT_FILENO, STDIN_FILENO);
    ::execv(command[0], command);
    throw_errno("cannot start a template");
}
} // namespace xdist
