#include "output/descriptor_capture.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "limits.hpp"
#include "platform/signals.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr auto capture_interval = 10ms;

int descriptor_of(std::size_t stream)
{
    return stream == 0 ? STDOUT_FILENO : STDERR_FILENO;
}
} // namespace

descriptor_capture::descriptor_capture(std::mutex& lock, sink deliver) : m_lock(lock), m_deliver(std::move(deliver))
{
    for (std::size_t stream = 0; stream < m_streams.size(); ++stream)
    {
        auto pipe = make_output_pipe();
        ::fcntl(pipe.ours.get(), F_SETPIPE_SZ, limits::mib);
        m_streams.at(stream).original =
            descriptor(::fcntl(descriptor_of(stream), F_DUPFD_CLOEXEC, 3), "cannot capture output");
        m_streams.at(stream).pipe = std::move(pipe.ours);
        ::dup2(pipe.theirs.get(), descriptor_of(stream));
    }
    const signals_blocked for_the_new_thread;
    m_thread = std::thread(&descriptor_capture::watch, this);
}

descriptor_capture::~descriptor_capture()
{
    for (std::size_t stream = 0; stream < m_streams.size(); ++stream)
    {
        ::dup2(m_streams.at(stream).original.get(), descriptor_of(stream));
    }
    m_stopping = true;
    m_wakeup.set();
    m_thread.join();
}

void descriptor_capture::watch()
{
    while (!m_stopping)
    {
        std::array<pollfd, 3> items{};
        {
            const std::scoped_lock held(m_lock);
            drain();
            items = {{{.fd = m_streams[0].pipe.get(), .events = POLLIN, .revents = 0},
                      {.fd = m_streams[1].pipe.get(), .events = POLLIN, .revents = 0},
                      {.fd = m_wakeup.get(), .events = POLLIN, .revents = 0}}};
        }
        // The first line after a pause goes out at once, and the lines behind it go as one message.
        wait_readable(m_wakeup.get(), clock::now() + capture_interval);
        ::poll(items.data(), items.size(), -1);
    }
}

void descriptor_capture::drain()
{
    for (std::size_t stream = 0; stream < m_streams.size(); ++stream)
    {
        auto& [original, pipe, unsent] = m_streams.at(stream);
        read_waiting(pipe, unsent);
        const auto whole = unsent.size() - unfinished_tail(unsent);
        if (whole > 0)
        {
            m_deliver(stream, valid_utf8(std::string_view(unsent).substr(0, whole)));
            unsent.erase(0, whole);
        }
    }
}
} // namespace xdist
