#include "agent/relay.hpp"

#include <cstring>

#include <zmq_addon.hpp>

#include "messages/sockets.hpp"

namespace xdist
{
from_agent::relay_opened relay::open()
{
    m_from_last = zmq::socket_t(m_context, zmq::socket_type::pull);
    m_from_last.set(zmq::sockopt::linger, 0);
    m_from_last.set(zmq::sockopt::rcvhwm, 32);
    const auto& curve = m_curve.emplace(m_context, m_from_last);
    return {.port = bind_free_port(m_from_last, "*"), .credentials = curve.credentials()};
}

void relay::connect(const to_agent::relay_to& next)
{
    m_to_next = zmq::socket_t(m_context, zmq::socket_type::push);
    m_to_next.set(zmq::sockopt::linger, 0);
    // A slow neighbour must not hold up this node's own copy.
    m_to_next.set(zmq::sockopt::sndhwm, 0);
    use_credentials(m_to_next, next.credentials);
    expect_heartbeats(m_to_next, 3s, 10s);
    zmq_socket_monitor(m_to_next.handle(), "inproc://relay", ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED);
    m_link_events = zmq::socket_t(m_context, zmq::socket_type::pair);
    m_link_events.set(zmq::sockopt::linger, 0);
    m_link_events.connect("inproc://relay");
    m_to_next.connect(next.endpoint);
    m_connected_by = clock::now() + 3s;
}

void relay::pass_on(const data_chunk& chunk)
{
    if (m_to_next)
    {
        try_send(m_to_next, to_agent::encode(chunk));
    }
}

void relay::add_items_to_poll(std::vector<zmq::pollitem_t>& items)
{
    if (m_curve)
    {
        items.push_back({m_from_last.handle(), 0, ZMQ_POLLIN, 0});
        items.push_back({m_curve->requests().handle(), 0, ZMQ_POLLIN, 0});
    }
    if (m_to_next)
    {
        items.push_back({m_link_events.handle(), 0, ZMQ_POLLIN, 0});
    }
}

std::optional<data_chunk> relay::receive()
{
    if (!m_curve)
    {
        return std::nullopt;
    }
    m_curve->authenticate();
    const auto raw = try_receive(m_from_last);
    return raw ? std::optional(std::get<data_chunk>(to_agent::decode(*raw))) : std::nullopt;
}

std::optional<from_agent::relay_state> relay::take_change()
{
    std::uint16_t happened = 0;
    if (zmq::multipart_t event; m_to_next && event.recv(m_link_events, ZMQ_DONTWAIT))
    {
        std::memcpy(&happened, event[0].data(), sizeof happened);
    }
    if (happened == 0 && clock::now() < m_connected_by)
    {
        return std::nullopt;
    }
    m_connected_by = never;
    const bool is_up = happened == ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
    if (!is_up)
    {
        // The link is closed, or ZeroMQ would reconnect and go on after a gap in the data.
        zmq_socket_monitor(m_to_next.handle(), nullptr, 0);
        m_to_next.close();
    }
    return from_agent::relay_state{.is_up = is_up};
}
} // namespace xdist
