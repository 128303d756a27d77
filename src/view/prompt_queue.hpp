#pragma once

#include <algorithm>
#include <deque>
#include <optional>

#include "events/events.hpp"

namespace xdist
{
/// Ranks' questions, asked one at a time. The rank just answered goes first if it soon asks again,
/// so that a debugging session is not interleaved with another rank's.
class prompt_queue
{
public:
    void add(event::question prompt) { m_waiting.push_back(std::move(prompt)); }
    void drop(int task)
    {
        std::erase_if(m_waiting, [&](const event::question& prompt) { return prompt.task == task; });
    }
    bool empty() const { return m_waiting.empty(); }

    void answered(int task, time_point now)
    {
        m_favoured = task;
        m_favoured_until = now + 500ms;
    }

    std::optional<event::question> take(time_point now)
    {
        auto next = std::ranges::find(m_waiting, m_favoured, &event::question::task);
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
    std::deque<event::question> m_waiting;
    int m_favoured = -1;
    time_point m_favoured_until;
};
} // namespace xdist
