#pragma once

#include <utility>
#include <vector>

#include "messages/agent_messages.hpp"

namespace xdist
{
/// The messages that wait to go to the agents. The supervisor only fills the outbox, and never touches a socket.
class outbox
{
public:
    struct entry
    {
        int node = 0;
        to_agent::message message;
    };

    explicit outbox(int nodes) : m_nodes(nodes) {}

    void send(int node, to_agent::message message) { m_waiting.push_back({node, std::move(message)}); }
    void broadcast(const to_agent::message& message)
    {
        for (int node = 0; node < m_nodes; ++node)
        {
            send(node, message);
        }
    }
    /// A number that no other request of this job has.
    int new_request() { return ++m_requests; }
    std::vector<entry> take() { return std::exchange(m_waiting, {}); }

private:
    int m_nodes;
    int m_requests = 0;
    std::vector<entry> m_waiting;
};
} // namespace xdist
