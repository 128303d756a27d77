#include "supervisor/stops/step_landing.hpp"

namespace xdist
{
namespace
{
std::vector<int> processes_in_cell(const std::vector<task>& ranks)
{
    std::vector<int> processes;
    for (const auto& one : ranks)
    {
        if (one.is_in_cell() && one.selected)
        {
            processes.push_back(one.process);
        }
    }
    return processes;
}
} // namespace

step_landing::step_landing(cell_context& cell, const std::vector<task>& ranks, time_point now)
    : m_cell(cell), m_processes(processes_in_cell(ranks)), m_request(cell.job.outgoing.new_request()),
      m_vote(m_processes), m_on_their_way(m_processes.begin(), m_processes.end()), m_explain_at(now + 300ms),
      m_give_up_at(now + 1s)
{
    cell.job.processes.tell(m_processes, to_rank::count_steps{.request = m_request});
}

void step_landing::take(int process, const from_rank::steps_made& answer)
{
    if (answer.request == m_request)
    {
        m_vote.take(process, answer);
    }
}

bool step_landing::advance(const std::vector<task>& ranks, time_point now)
{
    const auto working = processes_in_cell(ranks);
    std::erase_if(m_on_their_way, [&](int process) { return std::ranges::find(working, process) == working.end(); });
    if (!m_has_chosen && m_vote.is_complete())
    {
        if (!m_vote.are_all_stepping())
        {
            return true;
        }
        m_has_chosen = true;
        m_give_up_at = now + m_vote.patience();
        m_cell.job.processes.tell(working, to_rank::land_at{.step = m_vote.step(), .round = 0});
    }
    if (m_has_chosen && now >= m_explain_at && !m_on_their_way.empty())
    {
        m_cell.notice(
            "waiting for the next step, to stop every rank at the same one. A second Stop interrupts at once");
    }
    return m_on_their_way.empty() || now >= m_give_up_at;
}
} // namespace xdist
