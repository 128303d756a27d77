#pragma once

#include "supervisor/supervisor.hpp"

namespace xdist
{
/// Why a cell might compute something else on the waiting ranks than on new ranks. Empty if the ranks fit.
std::string why_unfit(const supervisor& waiting, const cell_request& request, const launch_plan& plan);
/// The imports that loaded something, once all the waiting ranks have reported the same.
std::optional<strings> imports_done(const supervisor& waiting);
/// Whether a cell that imports `wanted` imports all of `done`, each after only packages that precede it in `planned`.
bool imports_fit(const strings& planned, const strings& done, const strings& wanted);
} // namespace xdist
