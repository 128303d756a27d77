#include "supervisor/cell/shared_work.hpp"

#include <algorithm>

namespace xdist
{
void shared_work::take(const task& one, const from_rank::meet& report)
{
    m_waiting[one.index] = report;
}

void shared_work::take(const task& one, const from_rank::claim& report)
{
    m_counts.request = report.request;
    m_counts.done += report.done;
    m_counts.failed += report.failed;
    m_cell.job.processes.tell({one.process}, m_counts);
    m_counts.first += report.count;
}

void shared_work::take(const task& one, const from_rank::propose& report)
{
    constexpr std::size_t most_topics = 1000;
    const auto first = std::ranges::find(m_decisions, report.topic, &from_rank::propose::topic);
    const auto& decided = first == m_decisions.end() ? m_decisions.emplace_back(report) : *first;
    m_cell.job.processes.tell({one.process}, to_rank::answer{.request = report.request, .text = decided.text});
    if (m_decisions.size() > most_topics)
    {
        m_decisions.pop_front();
    }
}

void shared_work::take(const task& one, const from_rank::pass_on& report, const std::vector<task>& ranks)
{
    std::vector<int> receivers;
    for (const auto& peer : ranks)
    {
        if (peer.is_live() && std::ranges::find(report.ranks, peer.index) != report.ranks.end())
        {
            receivers.push_back(peer.process);
        }
    }
    m_cell.job.processes.tell(receivers, to_rank::passed_on{.sender = one.index, .content = report.content});
}

void shared_work::tick(const std::vector<task>& ranks)
{
    if (m_waiting.empty())
    {
        return;
    }
    std::vector<int> absent;
    for (const auto& one : ranks)
    {
        if (one.selected && !m_waiting.contains(one.index))
        {
            absent.push_back(one.index);
        }
    }
    const auto refusal = why_they_cannot_meet(ranks, absent);
    if (!absent.empty() && refusal.empty())
    {
        return;
    }
    std::string lines;
    for (const auto& [rank, report] : m_waiting)
    {
        lines += report.text + '\n';
        m_counts = report.is_opening ? to_rank::claimed() : m_counts;
    }
    const shared_bytes texts(std::move(lines));
    for (const auto& [rank, report] : std::exchange(m_waiting, {}))
    {
        if (const auto& one = ranks.at(static_cast<std::size_t>(rank)); one.is_live())
        {
            m_cell.job.processes.tell({one.process},
                                      to_rank::met{.request = report.request, .refusal = refusal, .texts = texts});
        }
    }
}

std::string shared_work::why_they_cannot_meet(const std::vector<task>& ranks, const std::vector<int>& absent) const
{
    const auto task_of = [&](int rank) -> const task& { return ranks.at(static_cast<std::size_t>(rank)); };
    std::vector<int> gone;
    std::ranges::copy_if(absent, std::back_inserter(gone), [&](int rank) { return !task_of(rank).is_active(); });
    const bool is_opening = m_waiting.begin()->second.is_opening;
    if (!gone.empty())
    {
        return fmt::format("{} left the cell {}", name_ranks("rank", gone),
                           is_opening ? "without calling map, and every rank has to" : "in the middle of the map");
    }
    if (is_opening && !absent.empty() &&
        std::ranges::all_of(absent, [&](int rank) { return task_of(rank).is_blocked; }))
    {
        return fmt::format("{} went on to a collective without calling map, and every rank has to",
                           name_ranks("rank", absent));
    }
    return "";
}
} // namespace xdist
