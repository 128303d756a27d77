#pragma once

#include "supervisor/cell/task.hpp"
#include "supervisor/request.hpp"
#include "supervisor/stops/stop_plan.hpp"

namespace xdist
{
/// How a cell ended, in the words that its error shows.
struct verdict
{
    enum class ending : std::uint8_t
    {
        ok,
        failed,
        interrupted
    };

    ending how = ending::ok;
    failure_report report;
};

/// What is left of a rank, or of a sweep's trial.
struct task_outcome : task_status
{
    explicit task_outcome(task_status status) : task_status(std::move(status)) {}

    pid_t pid = 0;
    /// Notes from the rank to the notebook, unread by the core.
    shared_bytes notes;
    /// The error that stands in the place of a trial that is not done, or of results that could not be loaded.
    std::optional<failure_report> own_error;
};

/// What is left of a cell once it has its verdict.
struct cell_outcome
{
    cell_request request;
    verdict result;
    /// The tasks of the last attempt.
    std::vector<task_outcome> tasks;
    result_set results;
    int last_attempt = 0;
    /// Whether the job ended during the cell, in which case the cell has reported the end.
    bool has_job_ended = false;
    /// Whether an option named any results, or a rank made a step.
    bool had_work_to_lose = false;
    /// Whether the ranks were left to save by themselves, so that `results` may not know of every save.
    bool was_cut_off = false;
    /// False if some of what was stored could not be loaded.
    bool is_whole = true;
};

/// What a verdict depends on, besides the tasks themselves.
struct circumstances
{
    bool tasks_are_independent = false;
    std::optional<stop_reason> stopped_by;
    /// Why the agents went away, if they did so unasked.
    std::string lost;
    /// The tasks that were killed while they handled the stop or saved.
    std::vector<int> cut_short;
};

verdict judge(const std::vector<task>& tasks, const cell_request& request, const circumstances& known);
/// A failed or unfinished trial's own report, for its place in the gathered lists.
failure_report judge_trial(const task& trial, const cell_sources& sources);
} // namespace xdist
