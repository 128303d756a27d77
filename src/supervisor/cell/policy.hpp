#pragma once

#include <csignal>

#include "supervisor/cell/task.hpp"
#include "supervisor/process_table.hpp"
#include "supervisor/stops/stop_plan.hpp"

namespace xdist
{
/// All that differs between fresh ranks, a group and a cell inside a job. A policy has no state.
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

    virtual int process_for(int slot, process_table& processes) const = 0;
    virtual bool failure_stops_others() const { return true; }
    /// Judges an exit that no stop has caused.
    virtual exit_meaning meaning_of_exit(const task& ended, bool was_clean) const = 0;
    /// Whether the cell still has to wait for this live task.
    virtual bool waits_for(const task& one) const = 0;
    /// Lets go of the processes that a trial no longer needs. Unless a policy says otherwise, every process stays.
    virtual void release(int cell, std::vector<task>& ranks, process_table& processes, bool is_stopping,
                         time_point now) const;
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
