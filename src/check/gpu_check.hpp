#pragma once

#include "check/peers.hpp"

namespace xdist
{
/// Reports on this rank's GPU and does a verified, timed NCCL all-reduce. Throws with the likely cause, and ends the
/// process with that cause if a step hangs.
void check_gpus(const peers& ranks, const environment& variables);
} // namespace xdist
