#include "messages/sockets.hpp"

#include <zmq_addon.hpp>

#include "limits.hpp"

namespace xdist
{
namespace
{
zmq::message_t as_part(const shared_bytes& bytes)
{
    // Large frames are a cell's data, which may be queued for many nodes at once and must not be copied for each.
    if (bytes.size() < 256 * limits::kib)
    {
        return {bytes.view().data(), bytes.size()};
    }
    const auto release = [](void* /*bytes*/, void* kept) { delete static_cast<shared_bytes*>(kept); };
    // ZeroMQ takes a writable pointer, and only reads from it.
    return {const_cast<char*>(bytes.view().data()), bytes.size(), release, new shared_bytes(bytes)};
}
} // namespace

bool try_send(zmq::socket_t& socket, const raw_message& outgoing)
{
    auto frames_left = outgoing.frames.size();
    const auto flags = [&]
    { return zmq::send_flags::dontwait | (frames_left > 0 ? zmq::send_flags::sndmore : zmq::send_flags::none); };
    if (!socket.send(zmq::buffer(outgoing.header), flags()))
    {
        return false;
    }
    // ZeroMQ takes the rest of a message whose first part it took.
    for (const auto& frame : outgoing.frames)
    {
        --frames_left;
        socket.send(as_part(frame), flags());
    }
    return true;
}

std::optional<raw_message> try_receive(zmq::socket_t& socket, message_sender* sender)
{
    zmq::multipart_t parts;
    if (!parts.recv(socket, ZMQ_DONTWAIT))
    {
        return std::nullopt;
    }
    if (sender != nullptr)
    {
        sender->identity = parts.popstr();
        const char* address = zmq_msg_gets(parts.at(0).handle(), "Peer-Address");
        sender->address = address == nullptr ? "" : address;
    }
    raw_message incoming{.header = parts.popstr(), .frames = {}};
    while (!parts.empty())
    {
        const auto frame = std::make_shared<zmq::message_t>(parts.pop());
        incoming.frames.emplace_back(frame, frame->to_string_view());
    }
    return incoming;
}

std::string bind_free_port(zmq::socket_t& socket, const std::string& address)
{
    socket.bind("tcp://" + address + ":*");
    const auto endpoint = socket.get(zmq::sockopt::last_endpoint);
    return endpoint.substr(endpoint.rfind(':') + 1);
}

void expect_heartbeats(zmq::socket_t& socket, std::chrono::milliseconds interval, std::chrono::milliseconds limit)
{
    socket.set(zmq::sockopt::heartbeat_ivl, static_cast<int>(interval.count()));
    socket.set(zmq::sockopt::heartbeat_timeout, static_cast<int>(limit.count()));
}
} // namespace xdist
