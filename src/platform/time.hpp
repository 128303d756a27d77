#pragma once

#include <algorithm>
#include <chrono>

namespace xdist
{
using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;
using time_point = clock::time_point;
inline constexpr time_point never = time_point::max();

inline clock::duration duration_of(double seconds)
{
    return std::chrono::duration_cast<clock::duration>(std::chrono::duration<double>(seconds));
}

inline double seconds_between(time_point from, time_point to)
{
    return std::chrono::duration<double>(to - from).count();
}

/// A timeout for poll: -1 for never, and rounded up so that the deadline has passed on waking.
inline std::chrono::milliseconds time_until(time_point deadline)
{
    if (deadline == never)
    {
        return -1ms;
    }
    const auto now = clock::now();
    return deadline <= now
               ? 0ms
               : std::min<std::chrono::milliseconds>(std::chrono::ceil<std::chrono::milliseconds>(deadline - now), 1h);
}
} // namespace xdist
