#pragma once

#include "launchers/agent_settings.hpp"
#include "launchers/launcher.hpp"

namespace xdist
{
/// Starts the agents as the tasks of one srun. Throws `usage_error` as `srun_command` does.
std::unique_ptr<launcher> make_slurm_launcher(const cell_options& options, const environment& variables);
/// The other half, on a node. `arguments` are the supervisor's port, and its address if the user gave one.
agent_settings slurm_agent_settings(const strings& arguments);
} // namespace xdist
