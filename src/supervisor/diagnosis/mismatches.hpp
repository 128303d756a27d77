#pragma once

#include "supervisor/diagnosis/rank_position.hpp"

namespace xdist
{
/// Names each rank's call and line if the ranks wait in collectives that can never meet. Otherwise returns "".
std::string describe_mismatch(const rank_positions& positions, std::size_t ranks, const cell_sources& sources,
                              time_point now);
} // namespace xdist
