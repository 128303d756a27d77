#include "agent/keeper.hpp"

#include <array>

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "platform/process.hpp"
#include "platform/signals.hpp"

namespace xdist
{
void keep_rank(pid_t rank)
{
    // A signal to every process is for the rank and the agent to act on.
    const signal_queue signals{SIGCHLD, SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2};
    // The template may now end without taking the rank along.
    signal_when_parent_ends(0);
    ::setsid();
    adopt_orphans();
    const auto say = [](const std::string& line) { ::send(STDIN_FILENO, line.data(), line.size(), MSG_NOSIGNAL); };
    say(fmt::format("{} {}\n", rank, ::getpid()));
    std::array<pollfd, 2> items{
        {{.fd = STDIN_FILENO, .events = POLLIN, .revents = 0}, {.fd = signals.get(), .events = POLLIN, .revents = 0}}};
    while (items[0].revents == 0)
    {
        signals.take();
        while (const auto ended = reap_any())
        {
            if (ended->pid == rank)
            {
                say(fmt::format("{} {}\n", ended->code, ended->signal));
            }
        }
        if (siginfo_t info{}; ::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0)
        {
            return;
        }
        ::poll(items.data(), items.size(), -1);
    }
    kill_descendants();
}
} // namespace xdist
