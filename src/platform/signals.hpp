#pragma once

#include <csignal>
#include <initializer_list>
#include <string>
#include <vector>

#include <sys/types.h>

#include "platform/descriptor.hpp"

namespace xdist
{
/// Makes a rank write its Python stack. A real-time signal, because frameworks use SIGUSR1 and SIGUSR2.
inline constexpr int stack_signal = 57;
/// Interrupts a cell that runs inside a job. SIGINT would stop the job.
inline constexpr int inner_interrupt_signal = 58;
/// Sent by Linux when a thread of the parent ends; see `parent_watch`.
inline constexpr int parent_signal = 59;
/// Tells the guard of a launcher's command that the agents have come, so that their ranks may have work to save.
inline constexpr int agents_present_signal = 60;
/// Ends a rank only if it has not begun a cell: from then on `catch_termination` makes the rank survive this signal.
/// So the rank decides, and not the supervisor, which may not have read yet that the cell began.
inline constexpr int end_if_starting_signal = SIGHUP;

std::string signal_name(int number);
void signal_main_thread(pid_t process, int number);
void signal_when_parent_ends(int number);

/// Blocks every signal in this thread, and so in the threads that it starts, while the object lives.
class signals_blocked
{
public:
    signals_blocked();
    signals_blocked(const signals_blocked&) = delete;
    signals_blocked& operator=(const signals_blocked&) = delete;
    ~signals_blocked();

private:
    sigset_t m_before{};
};

/// Turns signals into a descriptor to poll. Create the queue before any thread.
class signal_queue
{
public:
    signal_queue(std::initializer_list<int> numbers);
    int get() const { return m_source.get(); }
    std::vector<int> take() const;

private:
    descriptor m_source;
};

/// Notices the parent's death, even by SIGKILL. A pipe would not: the parent's forks hold it open. `parent_signal` also
/// comes when only one of the parent's threads ends, so ask `lost` after each signal.
class parent_watch
{
public:
    explicit parent_watch(pid_t parent);
    bool lost() const;

private:
    pid_t m_parent;
};
} // namespace xdist
