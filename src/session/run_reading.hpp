// What `%distributed show` and `xeus_distributed.runs()` read from a stored run's events.
#pragma once

#include "store/stored_job.hpp"
#include "view/charts.hpp"

namespace xdist
{
std::vector<event::metrics> metrics_of(const stored_job& run);
/// One chart for each metric. With several runs, each is one line in the colour of its place among them.
drawing draw_runs(const std::vector<stored_job>& runs);
/// Writes the ranks' log files into the run's folder, and returns where they are.
fs::path write_logs_of(const stored_job& run);
/// The last that is known of each rank or trial.
std::vector<task_outcome> tasks_of(const stored_job& run);
} // namespace xdist
