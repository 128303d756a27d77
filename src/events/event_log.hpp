#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <vector>

#include "events/events.hpp"

namespace xdist
{
/// One cell's events, in order. An event is kept until every cursor has read it. Any thread may use the log.
class event_log
{
public:
    /// A reader's place in the log. A cursor starts at the oldest kept event, and must not outlive the log.
    class cursor
    {
    public:
        explicit cursor(event_log& log);
        cursor(const cursor&) = delete;
        cursor& operator=(const cursor&) = delete;
        ~cursor();

        /// The events since the last call.
        std::vector<event::numbered> read();
        /// Returns true when there is something to read, and false when the cell has ended and there is not. Lets
        /// events pile up for `rest` first, unless the log fills up or the cell ends.
        bool wait(clock::duration rest = {}) const;

    private:
        event_log& m_log;
        std::list<std::uint64_t>::iterator m_next;
    };

    /// `when_room_is_made` is called, on a reader's thread, whenever the log stops being full.
    explicit event_log(std::function<void()> when_room_is_made = [] {})
        : m_when_room_is_made(std::move(when_room_is_made))
    {
    }

    void append(event::any what);
    /// Whether some reader is so far behind that the writer should wait. `append` takes events all the same.
    bool is_full() const;
    bool has_ended() const;
    /// Whether something came since the last call that a view should show now, and not at its panel's next redraw.
    bool take_urgency();

private:
    void drop_what_all_have_read();

    mutable std::mutex m_lock;
    std::condition_variable m_appended;
    std::condition_variable m_filled_or_ended;
    std::function<void()> m_when_room_is_made;
    std::deque<event::numbered> m_kept;
    std::size_t m_kept_bytes = 0;
    std::uint64_t m_next_number = 0;
    /// For each cursor, the number of the next event that it will read.
    std::list<std::uint64_t> m_cursors;
    bool m_is_urgent = false;
    bool m_has_ended = false;
};
} // namespace xdist
