#pragma once

#include <deque>
#include <optional>

#include "output/cell_event.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// Ranks' questions, asked one at a time. The rank just answered goes first if it soon asks again,
/// so that a debugging session is not interleaved with another rank's.
class prompt_queue
{
public:
    void add(cell_event prompt) { m_waiting.push_back(std::move(prompt)); }
    void drop(int member)
    {
        std::erase_if(m_waiting, [&](const cell_event& prompt) { return prompt.member == member; });
    }
    bool empty() const { return m_waiting.empty(); }

    void answered(int member, time_point now)
    {
        m_favoured = member;
        m_favoured_until = now + 500ms;
    }

    std::optional<cell_event> take(time_point now)
    {
        auto next = std::ranges::find(m_waiting, m_favoured, &cell_event::member);
        if (next == m_waiting.end() && now >= m_favoured_until)
        {
            next = m_waiting.begin();
        }
        if (next == m_waiting.end())
        {
            return std::nullopt;
        }
        auto prompt = std::move(*next);
        m_waiting.erase(next);
        return prompt;
    }

private:
    std::deque<cell_event> m_waiting;
    int m_favoured = -1;
    time_point m_favoured_until;
};
} // namespace xdist
