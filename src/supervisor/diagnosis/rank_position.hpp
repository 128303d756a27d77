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
    /// The collective that the rank has waited in from `since` on. Empty outside a collective.
    std::string collective;
    time_point since;
    bool announced = false;
    /// The flight recorder's latest entries, oldest first. Empty where torch records none.
    std::vector<from_rank::recorded_collective> recent;
    std::map<std::string, std::int64_t> begun;
    bool is_final = false;
    /// In microseconds: the rank's own time at its report, and the offset from the rank's clock to ours.
    std::int64_t reported_at = 0;
    std::int64_t to_our_clock = std::numeric_limits<std::int64_t>::max();
};
using rank_positions = std::map<int, rank_position>;
} // namespace xdist
