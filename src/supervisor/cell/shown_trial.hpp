// A sweep's readers see each trial as one task, however many ranks it has.
#pragma once

#include "supervisor/cell/task.hpp"

namespace xdist
{
task_status status_of_trial(int index, const std::vector<task>& ranks);
/// Rank 0's task, with the status and the fault of the whole trial.
task task_of_trial(int index, const std::vector<task>& ranks, const cell_sources& sources);
} // namespace xdist
