#pragma once

#include <string>

#include "platform/descriptor.hpp"

namespace xdist
{
std::string host_name();
/// The network interface that has this IPv4 address, or empty if there is none.
std::string interface_of(const std::string& address);

/// Keeps a free TCP port from being handed to anyone else. The port is bound but never listened on, so a server that
/// sets SO_REUSEADDR, as torch's and JAX's do, can still take it.
class port_reservation
{
public:
    explicit port_reservation(bool loopback_only);
    int number() const { return m_number; }

private:
    descriptor m_socket;
    int m_number = 0;
};
} // namespace xdist
