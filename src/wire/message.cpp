#include "wire/message.hpp"

#include <zmq_addon.hpp>

#include "errors.hpp"
#include "limits.hpp"

namespace xdist
{
std::string encode(const json& header)
{
    return header.dump(-1, ' ', false, json::error_handler_t::replace);
}

json decode(std::string_view bytes)
{
    if (bytes.size() > limits::message)
    {
        throw protocol_error("a message is over the size limit");
    }
    // Copying and printing JSON recurse, so a deep value must not get in.
    const auto refuse_depth = [](int depth, json::parse_event_t /*event*/, json& /*value*/)
    {
        if (depth > 32)
        {
            throw protocol_error("a message is nested too deeply");
        }
        return true;
    };
    auto header = json::parse(bytes, refuse_depth, false);
    if (!header.is_object() || !header.contains("type") || !header["type"].is_string())
    {
        throw protocol_error("a message is not a JSON object with a type");
    }
    return header;
}

bool try_send(zmq::socket_t& socket, message& outgoing)
{
    const auto header = encode(outgoing.header);
    if (!socket.send(zmq::buffer(header), zmq::send_flags::sndmore | zmq::send_flags::dontwait))
    {
        return false;
    }
    // ZeroMQ takes the rest of a message whose first frame it took.
    socket.send(outgoing.body, zmq::send_flags::dontwait);
    return true;
}

std::optional<message> try_receive(zmq::socket_t& socket, std::string* sender)
{
    zmq::multipart_t frames;
    if (!frames.recv(socket, ZMQ_DONTWAIT))
    {
        return std::nullopt;
    }
    if (sender != nullptr)
    {
        *sender = frames.popstr();
    }
    if (frames.size() != 2)
    {
        throw protocol_error("a message does not have two frames");
    }
    return message(decode(frames[0].to_string_view()), std::move(frames[1]));
}
} // namespace xdist
