#include "platform/termination.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>

#include <unistd.h>

namespace xdist
{
namespace
{
std::atomic<int> termination_descriptor = -1;
std::atomic<pid_t> terminated_process = 0;
std::atomic<pid_t> obeyed_agent = -1;
std::atomic<bool> has_been_terminated = false;

void on_termination(int number, siginfo_t* sender, void* /*context*/)
{
    const int errno_before = errno;
    has_been_terminated = true;
    if (::getpid() != terminated_process || sender->si_pid == ::getppid() || sender->si_pid == obeyed_agent ||
        ::write(termination_descriptor, "", 1) != 1)
    {
        die_of(number);
    }
    errno = errno_before;
}
} // namespace

void catch_termination(int descriptor)
{
    if (descriptor >= 0)
    {
        termination_descriptor = descriptor;
    }
    terminated_process = ::getpid();
    struct sigaction action{};
    if (::sigaction(SIGTERM, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
    {
        action.sa_sigaction = on_termination;
        action.sa_flags = SA_SIGINFO | SA_RESTART;
        ::sigaction(SIGTERM, &action, nullptr);
    }
    // systemd follows SIGTERM with SIGHUP as it ends a session. Unlike ignoring, a handler does not pass to programs.
    if (::sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
    {
        action.sa_handler = [](int /*number*/) {};
        action.sa_flags = SA_RESTART;
        ::sigaction(SIGHUP, &action, nullptr);
    }
}

void obey_termination_from(pid_t agent)
{
    obeyed_agent = agent;
}

bool was_terminated()
{
    return has_been_terminated;
}

void die_of(int signal)
{
    static_cast<void>(std::signal(signal, SIG_DFL));
    sigset_t only{};
    ::sigemptyset(&only);
    ::sigaddset(&only, signal);
    ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    static_cast<void>(std::raise(signal));
    ::_exit(128 + signal);
}
} // namespace xdist
