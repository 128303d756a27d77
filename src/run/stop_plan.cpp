#include "run/stop_plan.hpp"

namespace xdist
{
stop_plan::stop_plan(stop_reason reason, bool keep_ranks, time_point now)
    : m_reason(reason), m_keep_ranks(keep_ranks), m_began_at(now), m_last(now)
{
    const bool by_user = is_by_user();
    // Peers get a moment to meet the same error. After a mere echo, the real cause is still to be heard.
    clock::duration first_wait = reason == stop_reason::lost_peer ? 1500ms : 250ms;
    if (by_user)
    {
        first_wait = 0ms;
    }
    const auto add = [&](clock::duration wait, stop_action action)
    { m_steps.push_back({.wait = m_steps.empty() ? first_wait : wait, .action = action}); };
    if (by_user || keep_ranks)
    {
        add(0s, stop_action::interrupt);
    }
    if (keep_ranks)
    {
        add(1s, stop_action::sever);
    }
    add(keep_ranks ? 5s : 3s, stop_action::terminate);
    add(by_user || keep_ranks ? 2s : 3s, stop_action::kill);
}

void stop_plan::hurry()
{
    m_hurried = true;
    for (auto& [wait, action] : m_steps)
    {
        // A group's ranks still get a moment to be freed, and a stack takes one to be written.
        if (action == stop_action::terminate)
        {
            wait = std::min<clock::duration>(wait, m_keep_ranks ? 1000ms : 50ms);
        }
        else
        {
            wait = 0s;
        }
    }
}

std::optional<stop_action> stop_plan::take_due(time_point now)
{
    if (now < next_due())
    {
        return std::nullopt;
    }
    const auto action = m_steps.front().action;
    m_steps.pop_front();
    m_last = now;
    return action;
}
} // namespace xdist
