#include "platform/local_socket.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

namespace xdist
{
namespace
{
descriptor new_local_socket()
{
    return {::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "cannot open a socket"};
}

template <class Call>
bool call_with_address(const Call& call, const descriptor& socket, const std::string& path)
{
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    path.copy(address.sun_path, sizeof(address.sun_path) - 1);
    return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

descriptor if_peer_is_own_user(descriptor socket)
{
    ucred peer{};
    socklen_t size = sizeof(peer);
    const bool is_own =
        ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
    return is_own ? std::move(socket) : descriptor();
}
} // namespace

descriptor listen_at(const std::string& path)
{
    auto listener = new_local_socket();
    if (!call_with_address(::bind, listener, path) || ::chmod(path.c_str(), 0600) != 0 ||
        ::listen(listener.get(), SOMAXCONN) != 0)
    {
        throw_errno("cannot listen at " + path);
    }
    return listener;
}

descriptor accept_own_user(const descriptor& listener)
{
    const int fd = ::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    return fd < 0 ? descriptor() : if_peer_is_own_user({fd, "cannot accept a connection"});
}

descriptor connect_to_own_user(const std::string& path)
{
    auto socket = new_local_socket();
    return call_with_address(::connect, socket, path) ? if_peer_is_own_user(std::move(socket)) : descriptor();
}

bool send_all(const descriptor& socket, std::string_view bytes, clock::duration patience)
{
    auto deadline = clock::now() + patience;
    while (!bytes.empty() && clock::now() < deadline)
    {
        const auto count = ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
        if (count >= 0)
        {
            bytes.remove_prefix(static_cast<std::size_t>(count));
            deadline = clock::now() + patience;
            continue;
        }
        if (errno != EAGAIN && errno != EINTR)
        {
            return false;
        }
        pollfd item{.fd = socket.get(), .events = POLLOUT, .revents = 0};
        ::poll(&item, 1, static_cast<int>(time_until(deadline).count()));
    }
    return bytes.empty();
}

bool send_descriptors(const descriptor& socket, std::span<const int> descriptors)
{
    char zero = 0;
    iovec data{.iov_base = &zero, .iov_len = 1};
    std::vector<char> control(CMSG_SPACE(descriptors.size_bytes()));
    msghdr message{};
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    if (!descriptors.empty())
    {
        message.msg_control = control.data();
        message.msg_controllen = control.size();
        auto* header = reinterpret_cast<cmsghdr*>(control.data());
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
        std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
    }
    return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL) == 1;
}

void pass_bytes(int from, int to)
{
    const auto when_ready = [](int fd, short event, const auto& call)
    {
        ssize_t count = 0;
        while ((count = call()) < 0 && (errno == EAGAIN || errno == EINTR))
        {
            pollfd item{.fd = fd, .events = event, .revents = 0};
            ::poll(&item, 1, -1);
        }
        return static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    };
    std::string buffer(std::size_t{1} << 18, '\0');
    std::string_view unsent;
    for (std::size_t count = 1; count > 0;)
    {
        if (unsent.empty())
        {
            count = when_ready(from, POLLIN, [&] { return ::read(from, buffer.data(), buffer.size()); });
            unsent = {buffer.data(), count};
        }
        else
        {
            count = when_ready(to, POLLOUT, [&] { return ::write(to, unsent.data(), unsent.size()); });
            unsent.remove_prefix(count);
        }
    }
    ::shutdown(to, SHUT_WR);
}
} // namespace xdist
