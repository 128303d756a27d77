#include "supervisor/stops/stop_plan.hpp"

namespace xdist
{
std::optional<stop_action> stop_plan::due(time_point now) const
{
    return now >= next_due() ? std::optional(m_steps.at(m_taken).action) : std::nullopt;
}

void stop_plan::take(time_point now)
{
    m_last_due += m_steps.at(m_taken++).wait;
    m_last_taken = now;
}

time_point stop_plan::next_due() const
{
    if (m_taken == m_steps.size())
    {
        return never;
    }
    const auto& step = m_steps[m_taken];
    return m_is_hurried ? m_last_taken + step.hurried_wait : m_last_due + step.wait;
}
} // namespace xdist
