#include "failure/report.hpp"

#include <algorithm>
#include <csignal>
#include <functional>

#include "failure/remedies.hpp"
#include "platform/signals.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
using outcome_list = std::vector<const rank_outcome*>;
constexpr std::size_t most_groups = 8;

outcome_list ended_as(const std::vector<rank_outcome>& outcomes, rank_outcome::ending how)
{
    outcome_list found;
    for (const auto& outcome : outcomes)
    {
        if (outcome.how == how)
        {
            found.push_back(&outcome);
        }
    }
    return found;
}

std::string name(const std::string& noun, const outcome_list& outcomes)
{
    std::vector<int> ranks;
    for (const auto* outcome : outcomes)
    {
        ranks.push_back(outcome->rank);
    }
    return name_ranks(noun, ranks);
}

/// Groups keep the order of their first members.
std::vector<outcome_list> group_by(const outcome_list& outcomes,
                                   const std::function<std::string(const rank_outcome&)>& key)
{
    std::map<std::string, std::size_t> positions;
    std::vector<outcome_list> groups;
    for (const auto* outcome : outcomes)
    {
        const auto [entry, is_new] = positions.try_emplace(key(*outcome), groups.size());
        if (is_new)
        {
            groups.emplace_back();
        }
        groups[entry->second].push_back(outcome);
    }
    return groups;
}

std::string show_error(const outcome_list& group, const std::string& noun, const cell_sources& sources)
{
    const auto& first = *group.front();
    if (first.fault.traceback.empty())
    {
        const auto frames = describe_frames(first.frames, sources);
        return fmt::format("{}{}{}", describe_failure(name(noun, group), first.fault),
                           frames.empty() ? "\n" : ", at:\n", frames);
    }
    auto text = fmt::format("[{}] {}", name(noun, group), first.fault.traceback);
    const auto messages = group_by(group, [](const auto& outcome) { return outcome.fault.summary; });
    for (std::size_t other = 1; other < std::min(messages.size(), most_groups); ++other)
    {
        text += fmt::format("  on {}: {}\n", name(noun, messages[other]),
                            shorten(messages[other].front()->fault.summary, 300));
    }
    return text;
}
} // namespace

bool failure::is_lost_peer() const
{
    return xdist::is_lost_peer(summary);
}

std::string describe_failure(const std::string& who, const failure& fault)
{
    if (!fault.summary.empty())
    {
        return fmt::format("{} failed: {}", who, shorten(fault.summary, 2000));
    }
    if (fault.signal == 0)
    {
        return fmt::format("{} exited with status {}", who, fault.exit_code.value_or(0));
    }
    auto text = fmt::format("{} died of {}", who, signal_name(fault.signal));
    if (fault.out_of_memory)
    {
        return text + ": it ran out of memory, as the cgroup's counters confirm";
    }
    return fault.signal == SIGKILL ? text + ", which often means that the machine ran out of memory" : text;
}

failure_report report_failure(const std::vector<rank_outcome>& outcomes, const std::string& noun,
                              const cell_sources& sources, bool independent)
{
    auto failed = ended_as(outcomes, rank_outcome::ending::failed);
    // A dying rank's sockets close before its end is known, so its peers can be the first to complain.
    const auto is_echo = [&](const rank_outcome* outcome) { return !independent && outcome->fault.is_lost_peer(); };
    std::ranges::sort(failed, {}, [&](const rank_outcome* outcome)
                      { return std::pair(is_echo(outcome), independent ? outcome->rank : outcome->fault.order); });
    const auto& cause = *failed.front();
    auto fallen = ended_as(outcomes, rank_outcome::ending::stopped);
    while (!is_echo(&cause) && is_echo(failed.back()))
    {
        fallen.push_back(failed.back());
        failed.pop_back();
    }

    const auto groups =
        group_by(failed,
                 [&](const auto& outcome)
                 {
                     return outcome.fault.traceback.empty()
                                ? describe_failure("", outcome.fault) + describe_frames(outcome.frames, sources)
                                : outcome.fault.signature;
                 });
    // Ranks that raised the very same error are named together, as the panel counts them.
    const auto alike =
        group_by(failed, [](const auto& outcome) { return describe_failure("", outcome.fault); }).front();
    const auto who = independent ? name_ranks(noun, {cause.rank}) : shorten(name(noun, alike), 200);
    failure_report report{
        .headline = describe_failure(who, cause.fault), .details = "", .rank = cause.rank, .cause = cause.fault};
    for (std::size_t shown = 0; shown < std::min(groups.size(), most_groups); ++shown)
    {
        report.details += show_error(groups[shown], noun, sources);
    }
    if (report.details == report.headline + '\n')
    {
        report.details.clear();
    }
    if (groups.size() > most_groups)
    {
        report.details += fmt::format("… and {}.\n", counted(groups.size() - most_groups, "other error"));
    }
    if (cause.fault.traceback.empty())
    {
        report.cause.traceback = describe_frames(cause.frames, sources);
    }

    if (independent)
    {
        report.headline = fmt::format("{} of {} failed ({}); {}", failed.size(), counted(outcomes.size(), noun),
                                      shorten(name(noun, failed), 200), report.headline);
    }
    else if (const auto finished = ended_as(outcomes, rank_outcome::ending::finished);
             is_echo(&cause) && !finished.empty())
    {
        report.details += fmt::format("{} had already finished the cell while {} still waited in a collective.\n",
                                      name(noun, finished), name(noun, failed));
    }
    if (!fallen.empty())
    {
        report.details += fmt::format("{} only stopped because {} failed.\n", name(noun, fallen), who);
    }
    if (const auto remedy = remedy_for(cause.fault.traceback + cause.last_errors); !remedy.empty())
    {
        report.details += remedy + '\n';
    }
    return report;
}

std::string report_places(const std::vector<rank_outcome>& outcomes, const std::string& noun,
                          const cell_sources& sources)
{
    std::string text;
    const auto place = [&](const rank_outcome& outcome)
    {
        return fmt::format("{}\n{}", describe_place(outcome.frames, sources), describe_frames(outcome.frames, sources));
    };
    for (const auto& group : group_by(ended_as(outcomes, rank_outcome::ending::stopped), place))
    {
        text += fmt::format("{}: {}", name(noun, group), place(*group.front()));
    }
    if (const auto finished = ended_as(outcomes, rank_outcome::ending::finished); !finished.empty())
    {
        text += name(noun, finished) + ": finished\n";
    }
    return text;
}
} // namespace xdist
