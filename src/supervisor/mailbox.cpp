#include "supervisor/mailbox.hpp"

#include "limits.hpp"
#include <utility>

namespace xdist
{
std::vector<mailbox::letter> mailbox::take_received()
{
    const std::scoped_lock held(m_lock);
    if (std::exchange(m_received_bytes, 0) > limits::message && m_wake)
    {
        m_wake();
    }
    return std::exchange(m_received, {});
}

bool mailbox::wait(time_point deadline)
{
    std::unique_lock held(m_lock);
    m_changed.wait_until(held, deadline, [&] { return !m_received.empty() || !m_wake; });
    return !m_received.empty() || m_wake;
}

void mailbox::send(letter outgoing)
{
    const std::scoped_lock held(m_lock);
    if (m_wake)
    {
        m_outgoing.push_back(std::move(outgoing));
        m_wake();
    }
}

void mailbox::open(std::function<void()> wake)
{
    const std::scoped_lock held(m_lock);
    m_wake = std::move(wake);
}

void mailbox::close()
{
    open(nullptr);
    m_changed.notify_all();
}

void mailbox::receive(letter incoming)
{
    const std::scoped_lock held(m_lock);
    m_received_bytes += sizeof(letter) + incoming.content.size();
    m_received.push_back(std::move(incoming));
    m_changed.notify_all();
}

std::vector<mailbox::letter> mailbox::take_outgoing()
{
    const std::scoped_lock held(m_lock);
    return std::exchange(m_outgoing, {});
}

bool mailbox::is_full() const
{
    const std::scoped_lock held(m_lock);
    return m_received_bytes > limits::message;
}
} // namespace xdist
