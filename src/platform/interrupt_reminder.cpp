#include "platform/interrupt_reminder.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>

#include <sys/syscall.h>
#include <unistd.h>

namespace xdist
{
namespace
{
// SIGURG is ignored by default, so a library that resets every handler cannot make it fatal.
constexpr int reminder_signal = SIGURG;
constexpr long first_delay_ms = 20;
constexpr long longest_delay_ms = 10'000;

// Signal handlers can reach nothing but globals.
std::atomic<void (*)(int)> wrapped_handler;
std::atomic<long> delay_ms;
std::atomic<int> reminder_timer;
std::atomic<pid_t> timer_owner;

/// A delay of 0 cancels the reminder.
void remind_after(long milliseconds)
{
    // A fork has none of its parent's timers.
    if (timer_owner != ::getpid())
    {
        return;
    }
    const int saved = errno;
    delay_ms = milliseconds;
    const itimerspec once{.it_interval = {},
                          .it_value = {.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1'000'000}};
    ::syscall(SYS_timer_settime, reminder_timer.load(), 0, &once, nullptr);
    errno = saved;
}

void on_reminder(int /*number*/)
{
    remind_after(delay_ms < longest_delay_ms ? 2 * delay_ms : 0);
}

void on_interrupt(int number)
{
    remind_after(first_delay_ms);
    wrapped_handler.load()(number);
}

/// Uses raw system calls, since the old glibc that conda builds against keeps its timers in another library.
void create_timer()
{
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = reminder_signal;
    event._sigev_un._tid = static_cast<pid_t>(::syscall(SYS_gettid));
    if (int timer = 0; ::syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0)
    {
        reminder_timer = timer;
        timer_owner = ::getpid();
    }
}
} // namespace

void remind_of_interrupts()
{
    if (timer_owner != ::getpid())
    {
        create_timer();
    }
    struct sigaction action{};
    ::sigaction(reminder_signal, nullptr, &action);
    if (action.sa_handler == SIG_DFL)
    {
        action.sa_handler = on_reminder;
        action.sa_flags = 0;
        ::sigaction(reminder_signal, &action, nullptr);
    }
    ::sigaction(SIGINT, nullptr, &action);
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN && action.sa_handler != on_interrupt &&
        (action.sa_flags & SA_SIGINFO) == 0)
    {
        wrapped_handler = action.sa_handler;
        action.sa_handler = on_interrupt;
        ::sigaction(SIGINT, &action, nullptr);
    }
}

void remind_of_signal()
{
    remind_after(first_delay_ms);
}

void interrupt_taken()
{
    remind_after(0);
}
} // namespace xdist
