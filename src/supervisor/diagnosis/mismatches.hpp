#pragma once

#include "supervisor/diagnosis/rank_position.hpp"

namespace xdist
{
/// Names each rank's call and line if the ranks wait in collectives that can never meet. Otherwise returns "".
std::string describe_mismatch(const rank_positions& positions, std::size_t ranks, const cell_sources& sources,
                              time_point now);
/// Says so if the rank waits in a collective that a peer has finished the cell without. Otherwise returns "".
std::string describe_lone_wait(const rank_positions& positions, int rank, const std::vector<task>& tasks);
} // namespace xdist
