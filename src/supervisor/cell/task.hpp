#pragma once

#include <memory>
#include <set>

#include "events/task_status.hpp"
#include "failure/report.hpp"
#include "messages/shared_bytes.hpp"
#include "platform/shared_memory.hpp"

namespace xdist
{
/// One rank's or one trial's part in a cell.
struct task : task_status
{
    /// How far its process has got. After an error the task has failed, and its process still works on its clean-up.
    enum class progress : std::uint8_t
    {
        working,
        /// It has made its last report on this cell.
        reported,
        /// It has too, but it serves its peers' rendezvous.
        hosting_store,
        released,
        exited
    };

    /// In a sweep: its trial, and its rank in that. Other tasks are all members of trial 0.
    int trial = 0;
    int member = 0;
    int slot = 0;
    int process = -1;
    pid_t pid = 0;
    progress stage = progress::working;
    /// While it is `hosting_store`, when its peers' collectives with it are made to fail.
    time_point abort_collectives_at = never;
    /// A stop sends it no signal before then.
    time_point spared_until;

    /// The number of its latest question.
    int question = 0;
    failure fault;
    /// For a trial that is not done: the error that stands in its place. It is set once the cell has ended.
    std::optional<failure_report> own_error;
    std::string stack_dump;
    std::string last_errors;
    shared_bytes notes;
    std::shared_ptr<mapping> results;
    /// What it saved because the cell failed, or because the notebook replaced it.
    std::vector<std::shared_ptr<mapping>> saves;
    /// The requests for its saves and results that are on their way, and which of them is for the results.
    std::set<int> fetches;
    int results_request = 0;

    bool has_exited() const { return stage == progress::exited; }
    bool is_in_cell() const { return state == phase::running && stage == progress::working; }
    bool is_busy() const { return stage == progress::working || !fetches.empty(); }
    /// Does nothing if it has ended already.
    void end(phase how, time_point now);
    rank_outcome outcome() const;
};
} // namespace xdist
