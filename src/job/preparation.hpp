// The steps before a job starts that a kernel and a background job's supervisor share.
#pragma once

#include "plan/launch_plan.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
inventory devices_for(const cell_options& options, const environment& variables);
/// The plan is empty for remote nodes, which are not known yet.
launch_plan plan_here(const cell_options& options, const environment& variables);
} // namespace xdist
