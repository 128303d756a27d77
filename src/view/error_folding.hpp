#pragma once

#include "platform/time.hpp"
#include "text/strings.hpp"
#include <deque>
#include <map>
#include <set>

namespace xdist
{
/// Turns the same stderr line from several ranks into one, and counts warnings that come again.
/// Each rank's lines keep their order.
class error_folding
{
public:
    struct line
    {
        std::string text;
        std::vector<int> tasks;
    };

    /// A line waits a moment for `writers` ranks to write it. With 1, no line waits.
    void expect(std::size_t writers) { m_writers = writers; }
    void add(int task, std::string_view text, time_point now);
    /// The lines that all the ranks have written, or that have waited long enough.
    std::vector<line> take_due(time_point now);
    /// A line for each warning that was left out, with its count.
    std::vector<line> take_repeats();

private:
    struct waiting_line
    {
        line shown;
        std::string key;
        time_point due;
    };
    struct warning
    {
        std::string text;
        std::set<int> writers;
        std::map<int, std::size_t> repeats;
        bool is_waiting = true;
    };

    bool is_repeat(int task, std::string_view text, const std::string& key);
    bool is_due(const waiting_line& one, time_point now) const;

    std::size_t m_writers = 1;
    std::deque<waiting_line> m_waiting;
    std::map<std::string, warning> m_warnings;
    /// The tasks whose last line was a repeated warning. The line of code that Python prints next is left out too.
    std::set<int> m_after_repeat;
};
} // namespace xdist
