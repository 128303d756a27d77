#include "supervisor/cell/shown_trial.hpp"

#include <algorithm>
#include <ranges>

namespace xdist
{
namespace
{
/// A dying rank's peers can be the first to complain.
const task& likeliest_cause(const std::vector<task>& ranks)
{
    return *std::ranges::min_element(
        ranks, {}, [](const task& one)
        { return std::tuple(one.state != task::phase::failed, one.fault.is_lost_peer(), one.fault.order); });
}

failure fault_of_trial(const std::vector<task>& ranks, const cell_sources& sources)
{
    std::vector<rank_outcome> outcomes;
    std::ranges::transform(ranks, std::back_inserter(outcomes), &task::outcome);
    const auto report = report_failure(outcomes, "rank", sources, false);
    auto fault = report.cause;
    fault.summary = report.headline;
    fault.traceback = report.details;
    return fault;
}
} // namespace

task_status status_of_trial(int index, const std::vector<task>& ranks)
{
    using enum task::phase;
    task_status status = static_cast<const task_status&>(ranks.front());
    status.index = index;
    for (const auto state : {done, stopped, starting, running, failed})
    {
        status.state = std::ranges::find(ranks, state, &task::state) == ranks.end() ? status.state : state;
    }
    status.problem = likeliest_cause(ranks).problem;
    for (const auto& one : ranks | std::views::drop(1))
    {
        status.device += one.device.empty() || one.device == ranks.front().device ? "" : ", " + one.device;
        status.response = std::max(status.response, one.response);
        status.ended_at = std::max(status.ended_at, one.ended_at);
    }
    status.ended_at = status.state == failed ? likeliest_cause(ranks).ended_at : status.ended_at;
    return status;
}

task task_of_trial(int index, const std::vector<task>& ranks, const cell_sources& sources)
{
    auto whole = ranks.front();
    static_cast<task_status&>(whole) = status_of_trial(index, ranks);
    if (whole.state == task::phase::failed && ranks.size() > 1)
    {
        whole.fault = fault_of_trial(ranks, sources);
    }
    return whole;
}
} // namespace xdist
