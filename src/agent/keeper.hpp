// A forked rank is no child of its agent, so a keeper stands in as its parent. On its link to the agent a keeper writes
// one line with the rank's pid and its own, and one with the rank's exit code and signal.
#pragma once

#include <sys/types.h>

namespace xdist
{
/// Serves the link on standard input. Returns once the rank and all that it started have ended, and ends them all when
/// the agent closes the link or dies.
void keep_rank(pid_t rank);
} // namespace xdist
