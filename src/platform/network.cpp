#include "platform/network.hpp"

#include <array>

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

namespace xdist
{
std::string host_name()
{
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    return name.data();
}

std::string interface_of(const std::string& address)
{
    in_addr wanted{};
    ifaddrs* all = nullptr;
    if (::inet_pton(AF_INET, address.c_str(), &wanted) != 1 || ::getifaddrs(&all) != 0)
    {
        return "";
    }
    std::string name;
    for (const auto* one = all; one != nullptr; one = one->ifa_next)
    {
        const auto* its = reinterpret_cast<const sockaddr_in*>(one->ifa_addr);
        if (its != nullptr && its->sin_family == AF_INET && its->sin_addr.s_addr == wanted.s_addr)
        {
            name = one->ifa_name;
        }
    }
    ::freeifaddrs(all);
    return name;
}

port_reservation::port_reservation(bool loopback_only)
    : m_socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot open a socket")
{
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY);
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (::bind(m_socket.get(), generic, size) != 0 || ::getsockname(m_socket.get(), generic, &size) != 0)
    {
        throw_errno("cannot find a free port");
    }
    // SO_REUSEADDR is set after binding, or Linux may pick a port that another reservation holds.
    const int on = 1;
    ::setsockopt(m_socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    m_number = ntohs(address.sin_port);
}
} // namespace xdist
