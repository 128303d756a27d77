#pragma once

#include <sys/types.h>

namespace xdist
{
/// Where SIGTERM would end this process, makes it write a zero byte to `descriptor` instead. SIGTERM from the parent,
/// and in a fork, still ends it. Python cannot see this handler, so frameworks install theirs as they would anywhere.
/// A descriptor below 0 means the one of the last call.
void catch_termination(int descriptor);
/// Makes SIGTERM from `agent` count as the parent's, for a process whose parent is a keeper.
void obey_termination_from(pid_t agent);
/// Whether that handler has had a SIGTERM.
bool was_terminated();
/// Ends the process as that signal does by default.
[[noreturn]] void die_of(int signal);
} // namespace xdist
