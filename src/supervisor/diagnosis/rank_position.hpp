#pragma once

#include <map>

#include "messages/rank_messages.hpp"
#include "supervisor/cell/task.hpp"

namespace xdist
{
/// Where a rank last said that it was.
struct rank_position
{
    stack frames;
    /// It is empty unless the rank waits in a collective, as it has `since` then.
    std::string collective;
    time_point since;
    bool announced = false;
    /// Oldest first. It is empty where torch records none.
    std::vector<from_rank::recorded_collective> recent;
    /// In microseconds: the rank's own time, and what to add to such a time.
    std::int64_t reported_at = 0;
    std::int64_t to_our_clock = std::numeric_limits<std::int64_t>::max();
};
using rank_positions = std::map<int, rank_position>;
} // namespace xdist
