#include "supervisor/inner/step_meeting.hpp"

#include <algorithm>
#include <ranges>

namespace xdist
{
namespace
{
clock::duration patience_after(int misses)
{
    return 2s * (1U << static_cast<unsigned>(std::min(misses / 2, 3)));
}
} // namespace

void step_meeting::tick(const std::map<int, int>& ranks, time_point now)
{
    if (m_ranks != ranks)
    {
        end();
    }
    if (m_rest_until != never && now < m_rest_until)
    {
        return;
    }
    m_rest_until = never;
    if (ranks.empty() || have_all_arrived())
    {
        return;
    }
    if (m_ranks.empty())
    {
        m_ranks = ranks;
        m_request = m_outbox.new_request();
        ask({0, 0});
    }
    if (m_latest.size() == m_ranks.size() && earliest_common_step() != m_target)
    {
        ask(earliest_common_step());
    }
    // Waiting for a step costs the job nothing, so a try times out only once a rank is halted, or if the try passes
    // over reports, which may be the job's only steps.
    const auto holds_up_job = [](const auto& entry) { return entry.second.is_waiting; };
    if (std::ranges::any_of(m_latest, holds_up_job) || passes_over_reports())
    {
        m_give_up_at = std::min(m_give_up_at, now + patience_after(m_misses));
    }
    if (now >= m_give_up_at)
    {
        give_up(now);
    }
}

void step_meeting::ask(position target)
{
    m_target = target;
    const auto ids = std::views::keys(m_ranks);
    m_processes.tell({ids.begin(), ids.end()},
                     to_rank::wait_at_step{.request = m_request, .steps = target.first, .reports = target.second});
}

step_meeting::position step_meeting::earliest_common_step() const
{
    auto earliest = m_target;
    for (const auto& [process, at] : m_latest)
    {
        earliest = std::max(earliest, {at.steps, at.reports + (at.is_waiting ? 0 : 1)});
    }
    return passes_over_reports() && earliest.second > 0 ? position(earliest.first + 1, 0) : earliest;
}

/// Many loops report on rank 0 alone, or more often there. Then only optimizer steps are common to all ranks.
bool step_meeting::passes_over_reports() const
{
    const auto reporters = std::ranges::count_if(m_latest, [](const auto& entry) { return entry.second.has_reported; });
    return m_misses % 2 == 1 || (reporters > 0 && std::cmp_less(reporters, m_latest.size()));
}

void step_meeting::on_report(int process, const from_rank::at_step& report)
{
    if (report.request == m_request && m_ranks.contains(process))
    {
        m_latest[process] = report;
    }
}

bool step_meeting::have_all_arrived() const
{
    const auto has_arrived = [&](const auto& entry)
    { return entry.second.is_waiting && position(entry.second.steps, entry.second.reports) == m_target; };
    return !m_ranks.empty() && m_latest.size() == m_ranks.size() && std::ranges::all_of(m_latest, has_arrived);
}

void step_meeting::give_up(time_point now)
{
    std::vector<int> waiting;
    std::vector<int> missing;
    for (const auto& [process, rank] : m_ranks)
    {
        const auto found = m_latest.find(process);
        (found != m_latest.end() && found->second.is_waiting ? waiting : missing).push_back(rank);
    }
    if (!waiting.empty() && !missing.empty())
    {
        m_obstacle = fmt::format("{} did not come to the same step as {}, and ranks= can leave some out",
                                 name_ranks("rank", missing), name_ranks("rank", waiting));
    }
    // Ranks that never meet must still spend most of their time on the job.
    m_rest_until = m_misses < 2 || waiting.empty() ? now : now + 4 * patience_after(m_misses);
    ++m_misses;
    end();
}

void step_meeting::end()
{
    const auto ids = std::views::keys(m_ranks);
    m_processes.tell({ids.begin(), ids.end()}, to_rank::carry_on{});
    m_ranks.clear();
    m_latest.clear();
    m_give_up_at = never;
}
} // namespace xdist
