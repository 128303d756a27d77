#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "platform/environment.hpp"
#include "platform/time.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// How a process ended: by `signal` if that is not 0, else with `code`.
struct exit_status
{
    pid_t pid = 0;
    int code = 0;
    int signal = 0;
};

enum class leads : std::uint8_t
{
    group,
    /// The child has no terminal, and gets its own share where Linux shares the processors out by session.
    session
};

/// Starts `command` in a process group of its own, with default signals. `descriptors[n]` becomes its
/// descriptor n, and -1 means /dev/null. Throws if the program cannot be run.
pid_t spawn(const strings& command, const environment& variables, const std::vector<int>& descriptors,
            leads what = leads::group);
/// Any child that has ended, without waiting.
std::optional<exit_status> reap_any();
exit_status wait_for(pid_t child);
/// Makes orphaned descendants our children, so that `kill_descendants` finds descendants in other sessions.
void adopt_orphans();
/// Only for a process that has called `adopt_orphans`. Returns once every descendant is gone.
void kill_descendants();

/// What a child would inherit besides its variables: the directory, limits, umask, user, CPUs and priority. The text is
/// only for comparing.
std::string inherited_state();

/// How many CPUs this process may run on.
int usable_cpus();
std::optional<std::string> find_program(const std::string& name, const environment& variables);
/// What a short command prints. The command is killed at the deadline.
std::string output_of(const strings& command, const environment& variables, time_point deadline);
} // namespace xdist
