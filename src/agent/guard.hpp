#pragma once

#include <sys/types.h>

#include "platform/files.hpp"
#include "platform/signals.hpp"

namespace xdist
{
/// Cleans up after a parent or a child that cannot, because it was killed with SIGKILL.
class guard
{
public:
    guard(pid_t parent, fs::path folder);

    /// Waits until the child ends, the parent ends or SIGTERM comes. Then ends the child and every other descendant,
    /// removes the folder, and returns the child's status. A `child` of 0 guards the folder alone.
    int watch(pid_t child);

private:
    signal_queue m_signals{SIGCHLD, SIGTERM, SIGHUP, SIGINT, parent_signal};
    parent_watch m_parent;
    fs::path m_folder;
};
} // namespace xdist
