#pragma once

#include "supervisor/diagnosis/rank_position.hpp"

namespace xdist
{
/// Ranks that train together make the same steps a second, so a slow rank shows only by coming last to collectives.
class straggler_watch
{
public:
    /// Call once for each round of positions. Returns the panel's words if they have changed.
    std::optional<std::string> update(const rank_positions& positions, std::size_t ranks);

private:
    /// The number of the last collective that has been looked at, in each group.
    std::map<std::string, std::int64_t> m_seen;
    int m_suspect = -1;
    int m_rounds_late = 0;
    int m_rounds_on_time = 0;
    std::string m_said;
};
} // namespace xdist
