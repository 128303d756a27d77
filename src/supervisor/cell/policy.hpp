#pragma once

#include <csignal>

#include "supervisor/cell/task_table.hpp"
#include "supervisor/process_table.hpp"
#include "supervisor/stops/stop_plan.hpp"

namespace xdist
{
/// All that differs between fresh ranks, a group, a sweep and a cell inside a job. A policy has no state.
class policy
{
public:
    enum class exit_meaning : std::uint8_t
    {
        expected,
        success,
        failure
    };

    policy() = default;
    policy(const policy&) = delete;
    policy& operator=(const policy&) = delete;
    virtual ~policy() = default;

    /// Tasks take the slots in order. Those that are left over wait for a process to exit.
    virtual std::size_t task_count(const cell_request& /*request*/, int slots) const
    {
        return static_cast<std::size_t>(slots);
    }
    virtual int process_for(int slot, process_table& processes, const cell_request& request, bool is_last) const = 0;
    /// Whether each task is a trial, which gets an item of its own and goes on when another fails.
    virtual bool tasks_are_independent() const { return false; }
    virtual bool failure_stops_others() const { return !tasks_are_independent(); }
    /// For an exit that no stop has caused.
    virtual exit_meaning meaning_of_exit(const task& ended, bool was_clean) const = 0;
    /// Whether the cell still has to wait for this live task.
    virtual bool waits_for(const task& one) const = 0;
    /// Lets go of the processes that the cell no longer needs.
    virtual void release(int cell, task_table& tasks, process_table& processes, bool is_stopping,
                         time_point now) const = 0;
    virtual stop_steps steps_to_stop(stop_reason reason) const = 0;
    virtual int interrupt_signal() const { return SIGINT; }

    /// Whether processes are kept for later cells, so that their end is a loss even after a cell that succeeded.
    virtual bool keeps_processes() const = 0;
    /// What a cell's error adds when the job has ended during it.
    virtual std::string describe_end_of_job(const cell_options& /*options*/, bool /*were_agents_lost*/) const
    {
        return "";
    }
};

const policy& policy_for(const cell_options& options);
} // namespace xdist
