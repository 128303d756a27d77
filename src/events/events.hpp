// What a supervisor says about a cell. A reader needs nothing else to draw the cell or to write its logs.
// Runs store these, so a change here is a change of the stored format.
#pragma once

#include <variant>

#include "events/task_status.hpp"
#include "messages/shared_bytes.hpp"

namespace xdist::event
{
/// Why the cell has not launched yet, such as a scheduler's queue.
struct waiting
{
    std::string reason;
    XDIST_MESSAGE("waiting", reason)
};

/// The cell's data is on its way to other machines.
struct sending
{
    std::uint64_t bytes = 0;
    int nodes = 0;
    XDIST_MESSAGE("sending", bytes, nodes)
};

/// The nodes are there, so the number of tasks is known. `launched` comes before every event about a task.
struct launched
{
    int tasks = 0;
    XDIST_MESSAGE("launched", tasks)
};

struct task_changed
{
    task_status status;
    XDIST_MESSAGE("task_changed", status)
};

struct memory_measured
{
    int task = 0;
    std::uint64_t memory = 0;
    std::uint64_t gpu_memory = 0;
    XDIST_MESSAGE("memory_measured", task, memory, gpu_memory)
};

/// `stream` is 0 for stdout and 1 for stderr. `member` is the rank within a trial that has several.
struct output
{
    int task = 0;
    std::size_t stream = 0;
    shared_bytes bytes;
    int member = 0;
    XDIST_MESSAGE("output", task, stream, bytes, member)
};

/// The task's process has ended, so its unfinished lines will stay as they are.
struct output_ended
{
    int task = 0;
    XDIST_MESSAGE("output_ended", task)
};

struct display
{
    int task = 0;
    std::string updates;
    shared_bytes bundle;
    XDIST_MESSAGE("display", task, updates, bundle)
};

struct clear_output
{
    int task = 0;
    XDIST_MESSAGE("clear_output", task)
};

/// The bundle of the cell's last expression.
struct value
{
    int task = 0;
    shared_bytes bundle;
    XDIST_MESSAGE("value", task, bundle)
};

/// As in `from_rank::metrics`.
struct metrics
{
    int task = 0;
    std::vector<std::string> names;
    shared_bytes rows;
    XDIST_MESSAGE("metrics", task, names, rows)
};

/// What the panel says of a rank that is steadily slower than the others. An empty text withdraws the remark.
struct straggler
{
    std::string text;
    XDIST_MESSAGE("straggler", text)
};

struct question
{
    int task = 0;
    int request = 0;
    std::string prompt;
    bool password = false;
    XDIST_MESSAGE("question", task, request, prompt, password)
};

struct notice
{
    std::string text;
    XDIST_MESSAGE("notice", text)
};

/// `stopping` comes again if the user interrupts a cell that is already being stopped.
struct stopping
{
    time_point since;
    bool was_interrupted = false;
    XDIST_MESSAGE("stopping", since, was_interrupted)
};

/// `ended` comes exactly once. Only a notice about the log files can follow.
struct ended
{
    bool succeeded = false;
    /// The time of the end, which is set only for a cell that ended before it was read.
    time_point at = never;
    XDIST_MESSAGE("ended", succeeded, at)
};

using any = std::variant<waiting, sending, launched, task_changed, memory_measured, output, output_ended, display,
                         clear_output, value, metrics, straggler, question, notice, stopping, ended>;

struct numbered
{
    /// Events are numbered from 0 in each cell.
    std::uint64_t number = 0;
    any what;
};
} // namespace xdist::event
