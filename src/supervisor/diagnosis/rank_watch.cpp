#include "supervisor/diagnosis/rank_watch.hpp"

namespace xdist
{
void rank_watch::take(int trial, int rank, const from_rank::likeness& report)
{
    constexpr int most_said = 3;
    const bool is_of_trials = report.is_of_trials;
    auto& alike = m_alike[{is_of_trials ? -1 : trial, report.key}];
    const auto all = is_of_trials ? m_cell.trial_count() : static_cast<std::size_t>(m_cell.ranks_in_trial());
    alike.reporters.insert(is_of_trials ? trial : rank);
    alike.text = report.text.empty() ? alike.text : report.text;
    const bool is_shared = alike.reporters.size() >= (report.needs_all ? std::max<std::size_t>(all, 2) : 2);
    if (is_shared && !alike.text.empty() && !std::exchange(alike.is_said, true) && m_likenesses_said++ < most_said)
    {
        auto text = alike.text;
        const auto names =
            name_ranks(is_of_trials ? "trial" : "rank", {alike.reporters.begin(), alike.reporters.end()});
        m_cell.notice(text.starts_with("{}") ? text.replace(0, 2, names) : text);
    }
}

void rank_watch::tick(const std::vector<task>* peers, time_point now)
{
    if (now >= m_measure_memory_at)
    {
        m_measure_memory_at = now + 1s;
        m_cell.job.outgoing.broadcast(to_agent::measure_memory{});
    }
    if (now < m_ask_positions_at)
    {
        return;
    }
    m_ask_positions_at = now + collective_watch::ask_every;
    if (peers == nullptr)
    {
        return;
    }
    if (const auto stall = m_collectives.check(*peers, *m_cell.request.sources, now))
    {
        m_cell.log->append(event::notice{*stall});
    }
    if (const auto words = m_collectives.check_pace(peers->size()))
    {
        m_cell.log->append(event::straggler{*words});
    }
    // A cell with `into=` has its collectives cleared beforehand, and its ranks report no positions.
    for (const auto& [rank, reason] : m_collectives.take_lone_waiters(*peers))
    {
        m_cell.job.processes.tell({peers->at(static_cast<std::size_t>(rank)).process},
                                  to_rank::give_up_waiting{.cell = m_cell.number, .reason = reason});
    }
    std::vector<int> asked;
    for (const auto& one : *peers)
    {
        if (one.state == task::phase::running || (one.state == task::phase::done && one.is_live()))
        {
            asked.push_back(one.process);
        }
    }
    m_cell.job.processes.tell(asked, to_rank::report_position{.cell = m_cell.number});
}
} // namespace xdist
