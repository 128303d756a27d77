#pragma once

#include "supervisor/supervisor.hpp"

namespace xdist
{
/// Whether a cell would compute the same on these waiting ranks as on ranks started now.
bool standby_fits(const supervisor& waiting, const cell_request& request, const launch_plan& plan);
/// Whether a cell that runs `wanted` in order also runs all of `done`, and their packages in the same order.
bool imports_fit(const strings& done, const strings& wanted);
} // namespace xdist
