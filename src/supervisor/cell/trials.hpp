#pragma once

#include "supervisor/cell/task.hpp"
#include <span>

namespace xdist
{
/// With `per_trial=`, a trial is several tasks in a row. Everything outside the supervisor sees it as one.
task_status status_of_trial(std::span<const task> members);
/// One task for each trial, with the results of its rank 0.
std::vector<task> merge_trials(const std::vector<task>& tasks, int per_trial, const cell_sources& sources);
} // namespace xdist
