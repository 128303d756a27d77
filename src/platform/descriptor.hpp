#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "platform/time.hpp"

namespace xdist
{
[[noreturn]] void throw_errno(const std::string& action);

/// Owns one file descriptor. Every descriptor that this library opens is close-on-exec.
class descriptor
{
public:
    descriptor() = default;
    /// Takes the result of a system call, and throws with `action` if that failed.
    descriptor(int fd, const std::string& action);
    descriptor(descriptor&& other) noexcept : m_fd(std::exchange(other.m_fd, -1)) {}
    descriptor& operator=(descriptor&& other) noexcept
    {
        std::swap(m_fd, other.m_fd);
        return *this;
    }
    descriptor(const descriptor&) = delete;
    descriptor& operator=(const descriptor&) = delete;
    ~descriptor() { close(); }

    int get() const { return m_fd; }
    explicit operator bool() const { return m_fd >= 0; }
    /// A path that still leads to the file or folder after a rename, and is short enough for a socket's address.
    std::string path() const { return "/proc/self/fd/" + std::to_string(m_fd); }
    void close();

private:
    int m_fd = -1;
};

/// `ours` never blocks. `theirs` blocks, as a child expects.
struct channel
{
    descriptor ours;
    descriptor theirs;
};
channel make_output_pipe();
channel make_socket_pair();

/// Appends what is waiting, up to a pipe's capacity so that a fast writer cannot hold the caller.
/// Closes `source` at end-of-file.
void read_waiting(descriptor& source, std::string& into);
void write_all(int fd, std::string_view bytes, const std::string& action);
/// False at the deadline, and when a signal arrives.
bool wait_readable(int fd, time_point deadline);
/// Closes every descriptor but 0, 1 and 2.
void close_inherited_descriptors();
void raise_descriptor_limit();

/// Lets one thread end another's poll.
class wakeup
{
public:
    wakeup();
    int get() const { return m_event.get(); }
    void set() const;
    void clear() const;

private:
    descriptor m_event;
};
} // namespace xdist
