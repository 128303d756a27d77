#pragma once

#include "launchers/launcher.hpp"

namespace xdist
{
/// Starts one agent on this machine, which connects through a socket in the job's private folder.
std::unique_ptr<launcher> make_local_launcher();
} // namespace xdist
