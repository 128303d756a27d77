#include "events/event_log.hpp"

#include <algorithm>
#include <utility>

#include "limits.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t most_unread_bytes = 4 * limits::mib;

std::size_t memory_of(const event::any& what)
{
    std::size_t bytes = sizeof(event::numbered);
    if (const auto* output = std::get_if<event::output>(&what))
    {
        bytes += output->bytes.size();
    }
    else if (const auto* display = std::get_if<event::display>(&what))
    {
        bytes += display->bundle.size();
    }
    else if (const auto* value = std::get_if<event::value>(&what))
    {
        bytes += value->bundle.size();
    }
    else if (const auto* metrics = std::get_if<event::metrics>(&what))
    {
        bytes += metrics->rows.size();
    }
    return bytes;
}

bool can_wait(const event::any& what)
{
    return std::holds_alternative<event::launched>(what) || std::holds_alternative<event::task_changed>(what) ||
           std::holds_alternative<event::memory_measured>(what) || std::holds_alternative<event::value>(what) ||
           std::holds_alternative<event::metrics>(what);
}
} // namespace

event_log::cursor::cursor(event_log& log) : m_log(log)
{
    const std::scoped_lock held(log.m_lock);
    m_next = log.m_cursors.insert(log.m_cursors.end(), log.m_next_number - log.m_kept.size());
}

event_log::cursor::~cursor()
{
    const std::scoped_lock held(m_log.m_lock);
    m_log.m_cursors.erase(m_next);
    m_log.drop_what_all_have_read();
}

std::vector<event::numbered> event_log::cursor::read()
{
    const std::scoped_lock held(m_log.m_lock);
    const auto unread = static_cast<std::ptrdiff_t>(m_log.m_next_number - *m_next);
    std::vector<event::numbered> events(m_log.m_kept.end() - unread, m_log.m_kept.end());
    *m_next = m_log.m_next_number;
    m_log.drop_what_all_have_read();
    return events;
}

bool event_log::cursor::wait(clock::duration rest) const
{
    std::unique_lock held(m_log.m_lock);
    m_log.m_filled_or_ended.wait_for(held, rest,
                                     [&] { return m_log.m_kept_bytes > most_unread_bytes || m_log.m_has_ended; });
    m_log.m_appended.wait(held, [&] { return *m_next < m_log.m_next_number || m_log.m_has_ended; });
    return *m_next < m_log.m_next_number;
}

void event_log::append(event::any what)
{
    const std::scoped_lock held(m_lock);
    m_kept_bytes += memory_of(what);
    m_is_urgent = m_is_urgent || !can_wait(what) || m_kept_bytes > most_unread_bytes;
    m_has_ended = m_has_ended || std::holds_alternative<event::ended>(what);
    m_kept.push_back({.number = m_next_number++, .what = std::move(what)});
    drop_what_all_have_read();
    m_appended.notify_all();
    if (m_has_ended || m_kept_bytes > most_unread_bytes)
    {
        m_filled_or_ended.notify_all();
    }
}

void event_log::drop_what_all_have_read()
{
    const bool was_full = m_kept_bytes > most_unread_bytes;
    const auto needed = m_cursors.empty() ? m_next_number : std::ranges::min(m_cursors);
    for (; !m_kept.empty() && m_kept.front().number < needed; m_kept.pop_front())
    {
        m_kept_bytes -= memory_of(m_kept.front().what);
    }
    if (was_full && m_kept_bytes <= most_unread_bytes)
    {
        m_when_room_is_made();
    }
}

bool event_log::is_full() const
{
    const std::scoped_lock held(m_lock);
    return m_kept_bytes > most_unread_bytes;
}

bool event_log::has_ended() const
{
    const std::scoped_lock held(m_lock);
    return m_has_ended;
}

bool event_log::take_urgency()
{
    const std::scoped_lock held(m_lock);
    return std::exchange(m_is_urgent, false);
}
} // namespace xdist
