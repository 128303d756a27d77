#include "platform/signals.hpp"

#include <map>

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace xdist
{
std::string signal_name(int number)
{
    static const std::map<int, std::string> names{
        {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},   {SIGTRAP, "SIGTRAP"},
        {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"},
        {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"},
        {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
    const auto found = names.find(number);
    return found != names.end() ? found->second : "signal " + std::to_string(number);
}

void signal_main_thread(pid_t process, int number)
{
    ::syscall(SYS_tgkill, process, process, number);
}

void signal_when_parent_ends(int number)
{
    ::prctl(PR_SET_PDEATHSIG, number);
}

signals_blocked::signals_blocked()
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &m_before);
}

signals_blocked::~signals_blocked()
{
    pthread_sigmask(SIG_SETMASK, &m_before, nullptr);
}

signal_queue::signal_queue(std::initializer_list<int> numbers)
{
    sigset_t wanted;
    sigemptyset(&wanted);
    for (const int number : numbers)
    {
        sigaddset(&wanted, number);
    }
    pthread_sigmask(SIG_BLOCK, &wanted, nullptr);
    m_source = descriptor(::signalfd(-1, &wanted, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch signals");
}

std::vector<int> signal_queue::take() const
{
    std::vector<int> numbers;
    signalfd_siginfo info{};
    while (::read(get(), &info, sizeof info) == sizeof info)
    {
        numbers.push_back(static_cast<int>(info.ssi_signo));
    }
    return numbers;
}

parent_watch::parent_watch(pid_t parent) : m_parent(parent)
{
    signal_when_parent_ends(parent_signal);
}

bool parent_watch::lost() const
{
    return ::getppid() != m_parent;
}
} // namespace xdist
