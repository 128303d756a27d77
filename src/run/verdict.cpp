#include "run/verdict.hpp"

#include <ranges>

namespace xdist
{
verdict judge(const std::vector<member>& members, const cell_request& request, std::optional<stop_reason> stopped_by,
              const std::string& lost)
{
    const auto& options = request.options;
    const bool any_failed = std::ranges::find(members, member::phase::failed, &member::state) != members.end();
    const bool by_user = stopped_by == stop_reason::interrupt || stopped_by == stop_reason::timeout;
    if (!any_failed && !by_user && lost.empty())
    {
        return {};
    }

    std::vector<rank_outcome> outcomes;
    outcomes.reserve(members.size());
    for (const auto& one : members)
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
                ? concat("timed out: the cell ran for more than timeout=", options.timeout.value_or(0), " seconds")
                : "the cell was interrupted";
        result.how = stopped_by == stop_reason::timeout ? verdict::ending::failed : verdict::ending::interrupted;
    }
    else if (any_failed)
    {
        report = report_failure(outcomes, options.noun(), *request.sources, options.is_sweep());
        // Ranks that lose a node complain of their peers; the node is the news.
        if (!lost.empty() && (report.cause.is_lost_peer() || report.cause.signal != 0))
        {
            report.headline = lost;
        }
    }
    else
    {
        report.headline = lost;
    }
    std::vector<int> cut_short;
    for (const auto& one : members | std::views::filter(&member::was_cut_short))
    {
        cut_short.push_back(one.index);
    }
    if (!cut_short.empty())
    {
        report.details += concat(name_ranks(options.noun(), cut_short), cut_short.size() == 1 ? " was" : " were",
                                 " killed during clean-up, so a file that was being written may be incomplete. "
                                 "After one Stop, a rank gets grace=",
                                 options.grace, " seconds.\n");
    }
    if (!lost.empty() && report.headline != lost)
    {
        report.details += lost + '\n';
    }
    return result;
}

failure_report judge_trial(const member& trial, const cell_sources& sources)
{
    const auto name = name_ranks("trial", {trial.index});
    if (trial.state != member::phase::failed)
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
