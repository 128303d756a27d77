#include "supervisor/diagnosis/rank_watch.hpp"

namespace xdist
{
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
    std::vector<int> running;
    for (const auto& one : *peers)
    {
        if (one.state == task::phase::running)
        {
            running.push_back(one.process);
        }
    }
    m_cell.job.processes.tell(running, to_rank::report_position{.cell = m_cell.number});
}
} // namespace xdist
