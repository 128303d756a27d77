#pragma once

#include <map>

#include "messages/chunks.hpp"
#include "supervisor/nodes/node_table.hpp"

namespace xdist
{
/// Gets data to every remote node. Past two nodes, the first node is sent a copy, and each node passes the data on to
/// the next as it arrives. A node that its neighbour cannot reach is sent a copy of its own.
class data_relay
{
public:
    data_relay(const node_table& nodes, outbox& outgoing) : m_nodes(nodes), m_outbox(outgoing) {}

    /// Returns the request under which the agents keep the data, until `drop`.
    int send(const std::shared_ptr<mapping>& data);
    void drop(int request);
    bool has_arrived(int request) const;
    const std::string& path_on(int node, int request) const { return m_deliveries.at(request).paths.at(node); }
    /// Says once that large data has not been passed on. Otherwise returns "".
    std::string take_notice() { return std::exchange(m_notice, ""); }
    /// Says once why a node could not take data that was sent. Otherwise returns "".
    std::string take_refusal() { return std::exchange(m_refusal, ""); }

    void take(int node, const from_agent::data_refused& refused);
    void take(int node, const from_agent::relay_opened& opened);
    void take(int node, const from_agent::relay_state& state);
    void take(int node, const from_agent::data_arrived& arrived);

private:
    enum class source : std::uint8_t
    {
        undecided,
        supervisor,
        neighbour
    };

    struct delivery
    {
        std::vector<data_chunk> chunks;
        std::set<int> sent_to;
        std::map<int, std::string> paths;
    };

    void open_chain();
    void send_what_is_due();

    const node_table& m_nodes;
    outbox& m_outbox;
    /// Where each node gets its data from. Empty until the first data is sent.
    std::vector<source> m_sources;
    std::map<int, delivery> m_deliveries;
    std::string m_notice;
    std::string m_refusal;
    bool m_has_said_so = false;
};
} // namespace xdist
