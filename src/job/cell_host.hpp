#pragma once

#include "events/event_log.hpp"
#include "messages/rank_messages.hpp"
#include "supervisor/cell/verdict.hpp"

namespace xdist
{
/// Where a cell that the kernel shows is running: in a job of the kernel's own, or in a background job.
class cell_host
{
public:
    cell_host() = default;
    cell_host(const cell_host&) = delete;
    cell_host& operator=(const cell_host&) = delete;
    virtual ~cell_host() = default;

    /// A log for the next cell, which must not outlive the host. Make the log's cursors before anything else.
    virtual std::shared_ptr<event_log> new_log() = 0;
    /// Sleeps until the log has something urgent. False at the deadline, and when a signal arrives.
    virtual bool wait_for_events(time_point deadline) = 0;
    virtual void interrupt() = 0;
    virtual void answer(int task_index, const to_rank::answer& given) = 0;
    /// Returns the cell's outcome, and ends the log if that is still open.
    virtual cell_outcome take_outcome() = 0;
    /// Like `take_outcome`, for a caller that wants no outcome.
    virtual void abandon() { take_outcome(); }
};
} // namespace xdist
