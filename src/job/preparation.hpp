// The steps before a job starts that a kernel and a background job's supervisor share.
#pragma once

#include "plan/launch_plan.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
inventory devices_for(const cell_options& options, const environment& variables);
/// The plan is empty for remote nodes, which are not known yet.
launch_plan plan_here(const cell_options& options, const environment& variables);

/// Whether a second set of processes is worth starting, and fits in the free memory.
bool can_stand_by(const cell_request& request, int slots, std::uint64_t free_memory);
/// Lets a sweep start each slot's next trial while the slot is still busy, if `can_stand_by` allows.
void prepare_for_trials(cell_request& request, const launch_plan& plan);
} // namespace xdist
