#pragma once

#include <string>

#include <zmq.hpp>

namespace xdist
{
/// The listening half of CURVE: fresh keys, and a check that a peer holds the agents' key.
/// Encryption alone would admit anyone who learnt the server's public key.
class curve_server
{
public:
    /// Secures `socket`, which must not be bound yet.
    curve_server(zmq::context_t& context, zmq::socket_t& socket);

    /// One line that holds a secret, and so must never be on a command line.
    std::string credentials() const;
    /// Readable when a peer waits for `authenticate`.
    zmq::socket_t& requests() { return m_requests; }
    void authenticate();

private:
    struct key_pair
    {
        key_pair();
        std::string public_key;
        std::string secret_key;
    };

    key_pair m_server;
    key_pair m_agent;
    zmq::socket_t m_requests;
};

void use_credentials(zmq::socket_t& socket, const std::string& credentials);
} // namespace xdist
