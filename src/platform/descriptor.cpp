#include "platform/descriptor.hpp"

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <vector>

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

namespace xdist
{
namespace
{
channel own_ends(const std::array<int, 2>& ends)
{
    channel result{.ours = descriptor(ends[0], "cannot open a pipe"),
                   .theirs = descriptor(ends[1], "cannot open a pipe")};
    ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
    return result;
}
} // namespace

void throw_errno(const std::string& action)
{
    throw std::system_error(errno, std::generic_category(), action);
}

descriptor::descriptor(int fd, const std::string& action) : m_fd(fd)
{
    if (fd < 0)
    {
        throw_errno(action);
    }
}

void descriptor::close()
{
    if (m_fd >= 0)
    {
        ::close(std::exchange(m_fd, -1));
    }
}

channel make_output_pipe()
{
    std::array ends{-1, -1};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0)
    {
        throw_errno("cannot open a pipe");
    }
    return own_ends(ends);
}

channel make_socket_pair()
{
    std::array ends{-1, -1};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    {
        throw_errno("cannot open a socket pair");
    }
    return own_ends(ends);
}

void read_waiting(descriptor& source, std::string& into)
{
    if (!source)
    {
        return;
    }
    int waiting = 0;
    ::ioctl(source.get(), FIONREAD, &waiting);
    const auto before = into.size();
    // Reading one byte more lets an empty pipe report its end.
    into.resize(before + static_cast<std::size_t>(waiting) + 1);
    const auto count = ::read(source.get(), &into[before], into.size() - before);
    const bool ended = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    into.resize(before + static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    if (ended)
    {
        source.close();
    }
}

void write_all(int fd, std::string_view bytes, const std::string& action)
{
    while (!bytes.empty())
    {
        const auto count = ::write(fd, bytes.data(), bytes.size());
        if (count >= 0)
        {
            bytes.remove_prefix(static_cast<std::size_t>(count));
        }
        else if (errno != EINTR)
        {
            throw_errno(action);
        }
    }
}

bool wait_readable(int fd, time_point deadline)
{
    pollfd item{.fd = fd, .events = POLLIN, .revents = 0};
    return ::poll(&item, 1, static_cast<int>(time_until(deadline).count())) > 0;
}

void close_inherited_descriptors()
{
    std::vector<int> open;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    {
        open.push_back(std::stoi(entry.path().filename()));
    }
    for (const int fd : open)
    {
        if (fd > STDERR_FILENO)
        {
            ::close(fd);
        }
    }
}

void raise_descriptor_limit()
{
    constexpr rlim_t enough = 16384;
    rlimit limit{};
    if (::getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < enough)
    {
        limit.rlim_cur = std::min(enough, limit.rlim_max);
        ::setrlimit(RLIMIT_NOFILE, &limit);
    }
}

wakeup::wakeup() : m_event(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot open an event descriptor") {}

void wakeup::set() const
{
    ::eventfd_write(get(), 1);
}

void wakeup::clear() const
{
    eventfd_t count = 0;
    ::eventfd_read(get(), &count);
}
} // namespace xdist
