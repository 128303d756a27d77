#include "supervisor/front_end_queue.hpp"

#include "limits.hpp"
#include <utility>

namespace xdist
{
std::vector<front_end_queue::entry> front_end_queue::take_received()
{
    const std::scoped_lock held(m_lock);
    if (std::exchange(m_received_bytes, 0) > limits::message && m_wake)
    {
        m_wake();
    }
    return std::exchange(m_received, {});
}

bool front_end_queue::wait(time_point deadline)
{
    std::unique_lock held(m_lock);
    m_changed.wait_until(held, deadline, [&] { return !m_received.empty() || !m_wake; });
    return !m_received.empty() || m_wake;
}

void front_end_queue::send(entry outgoing)
{
    const std::scoped_lock held(m_lock);
    if (m_wake)
    {
        m_outgoing.push_back(std::move(outgoing));
        m_wake();
    }
}

void front_end_queue::open(std::function<void()> wake)
{
    const std::scoped_lock held(m_lock);
    m_wake = std::move(wake);
}

void front_end_queue::close()
{
    open(nullptr);
    m_changed.notify_all();
}

void front_end_queue::receive(entry incoming)
{
    const std::scoped_lock held(m_lock);
    m_received_bytes += sizeof(entry) + incoming.content.size();
    m_received.push_back(std::move(incoming));
    m_changed.notify_all();
}

std::vector<front_end_queue::entry> front_end_queue::take_outgoing()
{
    const std::scoped_lock held(m_lock);
    return std::exchange(m_outgoing, {});
}

bool front_end_queue::is_full() const
{
    const std::scoped_lock held(m_lock);
    return m_received_bytes > limits::message;
}
} // namespace xdist
