#include "supervisor/cell/trials.hpp"

#include <algorithm>

namespace xdist
{
namespace
{
/// A dying rank's peers can be the first to complain.
const task& likeliest_cause(std::span<const task> members)
{
    return *std::ranges::min_element(
        members, {}, [](const task& one)
        { return std::tuple(one.state != task::phase::failed, one.fault.is_lost_peer(), one.fault.order); });
}

failure fault_of_trial(std::span<const task> members, const cell_sources& sources)
{
    std::vector<rank_outcome> outcomes;
    for (const auto& one : members)
    {
        outcomes.emplace_back(one.outcome()).rank = one.member;
    }
    const auto report = report_failure(outcomes, "rank", sources, false);
    auto fault = report.cause;
    fault.summary = report.headline;
    fault.traceback = report.details;
    return fault;
}
} // namespace

task_status status_of_trial(std::span<const task> members)
{
    using enum task::phase;
    task_status status = static_cast<const task_status&>(members.front());
    status.index = members.front().trial;
    for (const auto state : {done, stopped, starting, running, failed})
    {
        status.state = std::ranges::find(members, state, &task::state) == members.end() ? status.state : state;
    }
    status.problem = likeliest_cause(members).problem;
    for (const auto& one : members.subspan(1))
    {
        status.device += one.device.empty() || one.device == members.front().device ? "" : ", " + one.device;
        status.response = std::max(status.response, one.response);
        status.ended_at = std::max(status.ended_at, one.ended_at);
    }
    status.ended_at = status.state == failed ? likeliest_cause(members).ended_at : status.ended_at;
    return status;
}

std::vector<task> merge_trials(const std::vector<task>& tasks, int per_trial, const cell_sources& sources)
{
    std::vector<task> trials;
    const auto width = static_cast<std::size_t>(per_trial);
    for (std::size_t first = 0; first < tasks.size(); first += width)
    {
        const auto members = std::span(tasks).subspan(first, width);
        auto& trial = trials.emplace_back(members.front());
        static_cast<task_status&>(trial) = status_of_trial(members);
        if (trial.state == task::phase::failed)
        {
            trial.fault = fault_of_trial(members, sources);
        }
    }
    return trials;
}
} // namespace xdist
