#pragma once

#include <optional>

#include "messages/agent_messages.hpp"
#include "messages/curve.hpp"
#include "platform/files.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// The socket that a job's agents connect to. Only one thread at a time may use it.
class agent_listener
{
public:
    struct network_access
    {
        std::string port;
        /// One line that holds a secret, for each agent's standard input.
        std::string credentials;
    };

    struct incoming
    {
        int node = 0;
        /// The node's address, as this machine sees it.
        std::string address;
        raw_message message;
    };

    /// Throws `usage_error` if the process has too few descriptors left.
    agent_listener();

    /// Call either `listen_in`, which returns the endpoint, or `listen_on_network`, once. Both throw `usage_error`.
    std::string listen_in(const fs::path& private_folder);
    network_access listen_on_network(const std::optional<std::string>& address);

    void send(int node, const to_agent::message& outgoing);
    std::optional<incoming> receive();
    /// Sleeps until the deadline, until one of `descriptors` is readable or, if `for_messages`, until a message comes.
    void wait(std::initializer_list<int> descriptors, bool for_messages, time_point deadline);

private:
    zmq::context_t m_context;
    zmq::socket_t m_socket{m_context, zmq::socket_type::router};
    std::optional<curve_server> m_curve;
};
} // namespace xdist
