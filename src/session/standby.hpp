#pragma once

#include "supervisor/supervisor.hpp"

namespace xdist
{
/// Why a cell might compute something else on these waiting ranks than on new ones. It is empty if it cannot.
std::string why_unfit(const supervisor& waiting, const cell_request& request, const launch_plan& plan);
/// Whether a cell that runs `wanted` in order also runs all of `done`, and their packages in the same order.
bool imports_fit(const strings& done, const strings& wanted);
} // namespace xdist
