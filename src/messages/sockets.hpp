#pragma once

#include <optional>

#include <zmq.hpp>

#include "messages/raw_message.hpp"

namespace xdist
{
/// Who sent a message to a ROUTER socket.
struct message_sender
{
    std::string identity;
    /// The sender's address as this machine sees it, which means something only over TCP.
    std::string address;
};

/// Never blocks. False if the peer's queue is full.
bool try_send(zmq::socket_t& socket, const raw_message& outgoing);
/// Never blocks. Pass `sender` for a ROUTER socket, and only then.
std::optional<raw_message> try_receive(zmq::socket_t& socket, message_sender* sender = nullptr);
/// Binds a free TCP port on `address`, which may be `*`, and returns its number.
std::string bind_free_port(zmq::socket_t& socket, const std::string& address);
/// Has ZeroMQ drop the connection after a silence of `limit`.
void expect_heartbeats(zmq::socket_t& socket, std::chrono::milliseconds interval, std::chrono::milliseconds limit);
} // namespace xdist
