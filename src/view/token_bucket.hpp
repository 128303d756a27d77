#pragma once

#include "platform/time.hpp"

namespace xdist
{
/// Allows a burst, and after it a steady rate.
class token_bucket
{
public:
    token_bucket(double burst, double per_second, time_point now)
        : m_burst(burst), m_per_second(per_second), m_tokens(burst), m_filled_at(now)
    {
    }

    void refill(time_point now)
    {
        m_tokens = std::min(m_burst, m_tokens + (seconds_between(m_filled_at, now) * m_per_second));
        m_filled_at = now;
    }

    bool has_tokens() const { return m_tokens > 0; }
    /// Spending may leave a debt.
    void spend(double tokens) { m_tokens -= tokens; }

private:
    double m_burst;
    double m_per_second;
    double m_tokens;
    time_point m_filled_at;
};
} // namespace xdist
