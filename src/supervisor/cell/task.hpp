#pragma once

#include <map>

#include "events/task_status.hpp"
#include "failure/report.hpp"
#include "messages/rank_messages.hpp"
#include "supervisor/cell/result_set.hpp"

namespace xdist
{
/// One rank's part in a trial. Its `index` is the rank.
struct task : task_status
{
    /// How far the process has got. After an error the task has failed, and the process still works on its clean-up.
    enum class progress : std::uint8_t
    {
        working,
        /// The rank has made its last report on this cell.
        reported,
        released,
        exited
    };

    int slot = 0;
    int process = -1;
    pid_t pid = 0;
    progress stage = progress::working;
    /// A rank that has reported stays alive while it hosts its peers' store, or has spare copies of pulled names.
    bool hosts_store = false;
    bool has_spare = false;
    /// When a rank that has reported and stays alive is told to abort its collectives, so that waiting peers fail.
    time_point abort_collectives_at = never;
    /// A stop sends the rank no signal before this time.
    time_point spared_until;
    /// Until when a rank that was asked to save may stay silent.
    time_point answer_due_at;

    /// Whether the rank has made a step, and so has something to save even if no option names it.
    bool is_training = false;
    bool trains_with_peers = false;
    /// Whether the rank has been in one collective for so long that it is unlikely to come out by itself.
    bool is_blocked = false;
    result_share share;
    bool has_delivered = false;
    /// A digest of what the rank trained of the pulled names, or empty.
    std::string weights;
    /// The parcels that the rank has announced and that are on their way, by the request that fetches each parcel.
    std::map<int, from_rank::packed> fetches;

    /// The request of the question that waits for an answer, or 0.
    int question = 0;
    failure fault;
    std::string stack_dump;
    std::string last_errors;
    shared_bytes notes;

    bool has_exited() const { return stage == progress::exited; }
    bool is_live() const { return state != phase::waiting && !has_exited(); }
    bool is_in_cell() const { return state == phase::running && stage == progress::working; }
    bool is_busy() const { return stage == progress::working || is_saving || !fetches.empty(); }
    /// Does nothing if the task has ended already.
    void end(phase how, time_point now);
    rank_outcome outcome() const;
};
} // namespace xdist
