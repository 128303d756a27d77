#include "supervisor/nodes/data_relay.hpp"

#include <algorithm>

namespace xdist
{
int data_relay::send(const std::shared_ptr<mapping>& data)
{
    if (m_sources.empty())
    {
        open_chain();
    }
    const int request = m_outbox.new_request();
    m_deliveries[request].chunks = chunks_of(data, request);
    send_what_is_due();
    return request;
}

void data_relay::open_chain()
{
    for (int node = 0; node < m_nodes.size(); ++node)
    {
        const bool has_neighbour = node > 0 && m_nodes.size() > 2;
        m_sources.push_back(has_neighbour ? source::undecided : source::supervisor);
        if (has_neighbour)
        {
            m_outbox.send(node, to_agent::open_relay{});
        }
    }
}

void data_relay::send_what_is_due()
{
    if (std::ranges::find(m_sources, source::undecided) != m_sources.end())
    {
        return;
    }
    for (auto& [request, one] : m_deliveries)
    {
        for (int node = 0; node < m_nodes.size(); ++node)
        {
            if (m_sources[static_cast<std::size_t>(node)] != source::supervisor || one.paths.contains(node) ||
                !one.sent_to.insert(node).second)
            {
                continue;
            }
            for (const auto& chunk : one.chunks)
            {
                m_outbox.send(node, chunk);
            }
            if (node > 0 && m_nodes.size() > 2 && one.chunks.size() > 1 && !std::exchange(m_has_said_so, true))
            {
                m_notice = fmt::format(
                    "node {} cannot pass data on to {}, so the notebook sends another copy, which takes longer",
                    m_nodes.name_of(node - 1), m_nodes.name_of(node));
            }
        }
    }
}

void data_relay::drop(int request)
{
    m_deliveries.erase(request);
    m_refusal.clear();
    m_outbox.broadcast(to_agent::drop_data{.request = request});
}

bool data_relay::has_arrived(int request) const
{
    return std::cmp_equal(m_deliveries.at(request).paths.size(), m_nodes.size());
}

void data_relay::take(int node, const from_agent::data_refused& refused)
{
    if (m_deliveries.contains(refused.request))
    {
        m_refusal = fmt::format("node {} cannot take the cell's data: {}", m_nodes.name_of(node), refused.error);
    }
}

void data_relay::take(int node, const from_agent::relay_opened& opened)
{
    m_outbox.send(node - 1,
                  to_agent::relay_to{.endpoint = fmt::format("tcp://{}:{}", m_nodes.address_of(node), opened.port),
                                     .credentials = opened.credentials});
}

void data_relay::take(int node, const from_agent::relay_state& state)
{
    m_sources.at(static_cast<std::size_t>(node) + 1) = state.is_up ? source::neighbour : source::supervisor;
    send_what_is_due();
}

void data_relay::take(int node, const from_agent::data_arrived& arrived)
{
    if (const auto found = m_deliveries.find(arrived.request); found != m_deliveries.end())
    {
        found->second.paths[node] = arrived.path;
    }
}
} // namespace xdist
