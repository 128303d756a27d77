#pragma once

#include "supervisor/supervisor.hpp"

namespace xdist
{
/// Why a cell might compute something else on these waiting ranks than on new ones. It is empty if it cannot.
std::string why_unfit(const supervisor& waiting, const cell_request& request, const launch_plan& plan);
/// The imports that loaded something, once all the waiting ranks have reported the same.
std::optional<strings> imports_done(const supervisor& waiting);
/// Whether a cell that runs `wanted` also runs all of `done`, after no package that did not come first in `planned`.
bool imports_fit(const strings& planned, const strings& done, const strings& wanted);
} // namespace xdist
