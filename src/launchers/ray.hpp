#pragma once

#include "launchers/agent_settings.hpp"
#include "launchers/launcher.hpp"

namespace xdist
{
/// Starts the agents as tasks in a placement group. Ray has only a Python client, so `node/ray_driver.py` starts them.
std::unique_ptr<launcher> make_ray_launcher(const cell_options& options);
/// The settings of an agent that Ray has started on a node.
agent_settings ray_agent_settings(const std::string& endpoint, int node, const std::string& address);
} // namespace xdist
