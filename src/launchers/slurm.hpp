#pragma once

#include "launchers/agent_settings.hpp"
#include "launchers/launcher.hpp"

namespace xdist
{
/// Starts the agents as the tasks of one srun. Throws `usage_error` as `srun_command` does.
std::unique_ptr<launcher> make_slurm_launcher(const cell_options& options, const environment& variables);
/// The settings of an agent that srun started. `arguments` are the supervisor's port, and its address if given.
agent_settings slurm_agent_settings(const strings& arguments);
} // namespace xdist
