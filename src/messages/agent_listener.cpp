#include "messages/agent_listener.hpp"

#include <sys/un.h>

#include "errors.hpp"
#include "limits.hpp"
#include "messages/sockets.hpp"
#include "platform/descriptor.hpp"

namespace xdist
{
namespace
{
/// libzmq aborts the process, and so the notebook, where it cannot get a descriptor for its own threads.
zmq::context_t context_with_spare_descriptors()
{
    try
    {
        const std::vector<wakeup> spare(24);
    }
    catch (const std::system_error& error)
    {
        throw usage_error(fmt::format(
            "the kernel has too few file descriptors left to start ranks ({}); close some files, or raise ulimit -n",
            error.code().message()));
    }
    return {};
}
} // namespace

agent_listener::agent_listener() : m_context(context_with_spare_descriptors())
{
    m_socket.set(zmq::sockopt::linger, 0);
    // A ROUTER drops what it cannot queue. Queued chunks cost no memory, so the send queue has no limit.
    m_socket.set(zmq::sockopt::sndhwm, 0);
    m_socket.set(zmq::sockopt::rcvhwm, 32);
    m_socket.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(2 * limits::message));
}

std::string agent_listener::listen_in(const fs::path& private_folder)
{
    const auto path = (private_folder / "socket").string();
    if (path.size() >= sizeof(sockaddr_un::sun_path))
    {
        throw usage_error(fmt::format("the temp folder's path is too long for a socket: {} has {} bytes, and the limit "
                                      "is {}; set TMPDIR to a shorter one",
                                      path, path.size(), sizeof(sockaddr_un::sun_path) - 1));
    }
    m_socket.bind("ipc://" + path);
    return "ipc://" + path;
}

agent_listener::network_access agent_listener::listen_on_network(const std::optional<std::string>& address)
{
    const auto& curve = m_curve.emplace(m_context, m_socket);
    try
    {
        return {.port = bind_free_port(m_socket, address.value_or("*")), .credentials = curve.credentials()};
    }
    catch (const zmq::error_t& error)
    {
        throw usage_error(
            fmt::format("cannot listen for nodes on {}: {}", address.value_or("any address"), error.what()));
    }
}

void agent_listener::send(int node, const to_agent::message& outgoing)
{
    const auto raw = to_agent::encode(outgoing);
    const auto identity = std::to_string(node);
    m_socket.send(zmq::buffer(identity), zmq::send_flags::sndmore);
    try_send(m_socket, raw);
}

std::optional<agent_listener::incoming> agent_listener::receive()
{
    message_sender sender;
    auto message = try_receive(m_socket, &sender);
    if (!message)
    {
        return std::nullopt;
    }
    return incoming{.node = static_cast<int>(to_integer(sender.identity).value_or(-1)),
                    .address = m_curve ? sender.address : "127.0.0.1",
                    .message = std::move(*message)};
}

void agent_listener::wait(std::initializer_list<int> descriptors, bool for_messages, time_point deadline)
{
    std::vector<zmq::pollitem_t> items;
    for (const int fd : descriptors)
    {
        items.push_back({nullptr, fd, ZMQ_POLLIN, 0});
    }
    if (for_messages)
    {
        items.push_back({m_socket.handle(), 0, ZMQ_POLLIN, 0});
    }
    if (m_curve)
    {
        items.push_back({m_curve->requests().handle(), 0, ZMQ_POLLIN, 0});
    }
    zmq::poll(items, time_until(deadline));
    if (m_curve)
    {
        m_curve->authenticate();
    }
}
} // namespace xdist
