#include "supervisor/nodes/node_preparation.hpp"

namespace xdist
{
bool node_preparation::advance()
{
    if (m_step != step::sending && (!m_cell.job.nodes.is_remote() || survey()))
    {
        m_step = step::sending;
    }
    const bool is_ready = m_step == step::sending && send_data();
    if (auto refusal = m_cell.job.relay.take_refusal(); !refusal.empty())
    {
        m_problem = std::move(refusal);
    }
    return is_ready && m_problem.empty();
}

bool node_preparation::survey()
{
    if (std::exchange(m_step, step::surveying) == step::not_begun)
    {
        m_cell.job.survey.begin(m_cell.request, m_cell.job.processes.program());
    }
    const auto found = m_cell.job.survey.advance();
    if (!found)
    {
        return false;
    }
    for (const auto& text : found->notices)
    {
        m_cell.notice(text);
    }
    m_problem = found->problem;
    return m_problem.empty();
}

bool node_preparation::send_data()
{
    const auto& nodes = m_cell.job.nodes;
    if (auto data = std::exchange(m_cell.request.data, nullptr))
    {
        if (nodes.is_remote())
        {
            m_cell.log->append(event::sending{.bytes = data->size(), .nodes = nodes.size()});
        }
        m_cell.transfer.offer(std::move(data));
    }
    m_cell.notice(m_cell.job.relay.take_notice());
    return m_cell.transfer.has_arrived();
}
} // namespace xdist
