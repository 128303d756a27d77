#include "supervisor/cell/verdict.hpp"

#include <algorithm>

namespace xdist
{
verdict judge(const std::vector<task>& tasks, const cell_request& request, const circumstances& known)
{
    const auto& [are_independent, stopped_by, lost, cut_short] = known;
    const auto& options = request.options;
    const bool any_failed = std::ranges::find(tasks, task::phase::failed, &task::state) != tasks.end();
    const bool by_user = stopped_by && is_by_user(*stopped_by);
    if (!any_failed && !by_user && lost.empty())
    {
        return {};
    }

    std::vector<rank_outcome> outcomes;
    outcomes.reserve(tasks.size());
    for (const auto& one : tasks)
    {
        outcomes.push_back(one.outcome());
    }
    verdict result{.how = verdict::ending::failed, .report = {}};
    auto& report = result.report;
    if (by_user)
    {
        report.details = report_places(outcomes, options.noun(), *request.sources);
        const auto first = std::ranges::find(outcomes, rank_outcome::ending::stopped, &rank_outcome::how);
        report.rank = first == outcomes.end() ? -1 : first->rank;
        for (const auto& outcome : outcomes)
        {
            if (outcome.how == rank_outcome::ending::failed)
            {
                report.details += describe_failure(name_ranks(options.noun(), {outcome.rank}), outcome.fault) + '\n';
            }
        }
        report.cause.traceback = report.details;
        report.headline =
            stopped_by == stop_reason::timeout
                ? fmt::format("timed out: the cell ran for more than timeout={} seconds", options.timeout.value_or(0))
                : "the cell was interrupted";
        result.how = stopped_by == stop_reason::timeout ? verdict::ending::failed : verdict::ending::interrupted;
    }
    else if (any_failed)
    {
        report = report_failure(outcomes, options.noun(), *request.sources, are_independent);
        // Ranks that lose a node only report a broken connection, so the lost node is named as the cause.
        if (!lost.empty() && (report.cause.is_lost_peer() || report.cause.signal != 0))
        {
            report.headline = lost;
        }
    }
    else
    {
        report.headline = lost;
    }
    if (!cut_short.empty())
    {
        report.details +=
            fmt::format("{}{} killed during clean-up, so a file that was being written may be incomplete. After one "
                        "Stop, a rank gets grace={} seconds.\n",
                        name_ranks(options.noun(), cut_short), cut_short.size() == 1 ? " was" : " were", options.grace);
    }
    if (!lost.empty() && report.headline != lost)
    {
        report.details += lost + '\n';
    }
    return result;
}

failure_report judge_trial(const task& trial, const cell_sources& sources)
{
    const auto name = name_ranks("trial", {trial.index});
    if (trial.state != task::phase::failed)
    {
        return {.headline = name + " did not finish: the sweep was stopped",
                .details = "",
                .rank = trial.index,
                .cause = {}};
    }
    auto report = report_failure({trial.outcome()}, "trial", sources, true);
    report.headline = describe_failure(name, trial.fault);
    return report;
}
} // namespace xdist
