#pragma once

#include <deque>

#include "background/messages.hpp"
#include "messages/codec.hpp"
#include "platform/local_socket.hpp"

namespace xdist
{
/// One end of a stream of messages. Unlike a ZeroMQ socket, it tells when the other end is gone.
template <class Outgoing, class Incoming>
class connection
{
public:
    explicit connection(descriptor socket) : m_socket(std::move(socket)) {}

    /// Closes the connection if the other end is gone, or takes nothing for a minute.
    void send(const Outgoing& message)
    {
        if (m_socket && !send_all(m_socket, to_stream(codec::encode(message)), 1min))
        {
            m_socket.close();
        }
    }

    /// Returns nothing at the deadline, after a signal, or once the connection is closed. Throws `protocol_error`.
    std::optional<Incoming> receive(time_point deadline)
    {
        while (m_arrived.empty() && m_socket && wait_readable(m_socket.get(), deadline))
        {
            std::string bytes;
            read_waiting(m_socket, bytes);
            std::ranges::move(m_splitter.feed(bytes), std::back_inserter(m_arrived));
        }
        if (m_arrived.empty())
        {
            return std::nullopt;
        }
        const auto bytes = std::move(m_arrived.front());
        m_arrived.pop_front();
        return codec::decode<Incoming>(from_stream(bytes));
    }

    /// Like `receive`, but a signal does not end the wait.
    std::optional<Incoming> await(time_point deadline)
    {
        auto message = receive(deadline);
        while (!message && !is_closed() && clock::now() < deadline)
        {
            message = receive(deadline);
        }
        return message;
    }

    bool is_closed() const { return !m_socket && m_arrived.empty(); }

private:
    descriptor m_socket;
    message_splitter m_splitter;
    std::deque<shared_bytes> m_arrived;
};

using job_connection = connection<to_background::message, from_background::message>;
using kernel_connection = connection<from_background::message, to_background::message>;
} // namespace xdist
