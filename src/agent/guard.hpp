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
    guard(pid_t parent, fs::path folder, bool guards_agent);

    /// Waits until the child ends, the parent ends or SIGTERM comes. Then ends the child and every other descendant,
    /// removes the folder, and returns the child's status. A `child` of 0 guards the folder alone.
    int watch(pid_t child);

private:
    void take_signals(pid_t child);
    void end_child(pid_t child);

    signal_queue m_signals{SIGCHLD, SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2, parent_signal, agents_present_signal};
    parent_watch m_parent;
    fs::path m_folder;
    bool m_guards_agent;
    bool m_are_agents_present = false;
    bool m_has_lost_parent = false;
    bool m_was_asked = false;
    time_point m_end_child_at = never;
    time_point m_give_up_at = never;
};
} // namespace xdist
