#include "messages/curve.hpp"

#include <array>

#include <zmq_addon.hpp>

#include "errors.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t key_bytes = 32;
using printable_key = std::array<char, 41>;

std::string printable(const zmq::message_t& key)
{
    printable_key text{};
    if (key.size() == key_bytes)
    {
        zmq_z85_encode(text.data(), key.data<std::uint8_t>(), key_bytes);
    }
    return text.data();
}
} // namespace

curve_server::key_pair::key_pair()
{
    printable_key open{};
    printable_key secret{};
    if (zmq_curve_keypair(open.data(), secret.data()) != 0)
    {
        throw usage_error("several nodes need a ZeroMQ that was built with CURVE, and this one was not");
    }
    public_key = open.data();
    secret_key = secret.data();
}

curve_server::curve_server(zmq::context_t& context, zmq::socket_t& socket) : m_requests(context, zmq::socket_type::rep)
{
    m_requests.set(zmq::sockopt::linger, 0);
    m_requests.bind("inproc://zeromq.zap.01");
    socket.set(zmq::sockopt::zap_domain, "agents");
    socket.set(zmq::sockopt::curve_server, true);
    socket.set(zmq::sockopt::curve_secretkey, m_server.secret_key);
}

std::string curve_server::credentials() const
{
    return join({m_server.public_key, m_agent.public_key, m_agent.secret_key}, " ") + '\n';
}

void curve_server::authenticate()
{
    // The frames are those of ZeroMQ's RFC 27: version, id, domain, address, identity, mechanism, key.
    for (zmq::multipart_t request; request.recv(m_requests, ZMQ_DONTWAIT);)
    {
        const bool known = request.size() == 7 && request[5].to_string_view() == "CURVE" &&
                           printable(request[6]) == m_agent.public_key;
        zmq::multipart_t reply;
        for (const auto& frame : strings{"1.0", request[1].to_string(), known ? "200" : "400", "", "", ""})
        {
            reply.addstr(frame);
        }
        reply.send(m_requests);
    }
}

void use_credentials(zmq::socket_t& socket, const std::string& credentials)
{
    const auto keys = split(trim(credentials), ' ');
    if (keys.size() != 3)
    {
        throw protocol_error("no keys came on standard input");
    }
    socket.set(zmq::sockopt::curve_serverkey, keys[0]);
    socket.set(zmq::sockopt::curve_publickey, keys[1]);
    socket.set(zmq::sockopt::curve_secretkey, keys[2]);
}
} // namespace xdist
