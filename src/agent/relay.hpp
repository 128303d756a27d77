#pragma once

#include <optional>

#include "messages/agent_messages.hpp"
#include "messages/curve.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// An agent's links to its neighbours in the chain along which nodes pass data on. Each link has keys of its own.
class relay
{
public:
    explicit relay(zmq::context_t& context) : m_context(context) {}

    from_agent::relay_opened open();
    void connect(const to_agent::relay_to& next);
    /// Does nothing without a link to a next node.
    void pass_on(const data_chunk& chunk);

    void add_items_to_poll(std::vector<zmq::pollitem_t>& items);
    time_point deadline() const { return m_connected_by; }
    /// `receive` and `take_change` never block. Call both after each poll.
    std::optional<data_chunk> receive();
    std::optional<from_agent::relay_state> take_change();

private:
    zmq::context_t& m_context;
    zmq::socket_t m_from_last;
    std::optional<curve_server> m_curve;
    zmq::socket_t m_to_next;
    zmq::socket_t m_link_events;
    time_point m_connected_by = never;
};
} // namespace xdist
