#pragma once

#include "launchers/agent_settings.hpp"
#include "launchers/launcher.hpp"

namespace xdist
{
/// Starts an agent on each of `hosts=`, which talks through its ssh's standard input and output.
/// Throws `usage_error` if there is no ssh.
std::unique_ptr<launcher> make_ssh_launcher(const cell_options& options, const environment& variables);

/// The agent's side, on a node. `connect_through_ssh` starts a thread, so call it after the guard's fork.
agent_settings ssh_agent_settings(int node);
void connect_through_ssh(agent_settings& settings);
} // namespace xdist
