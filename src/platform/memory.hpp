#pragma once

#include <cstdint>

#include <sys/types.h>

namespace xdist
{
/// Bytes that can be taken before the machine or this process's cgroup runs out.
std::uint64_t available_memory();
std::uint64_t resident_memory(pid_t process);
/// How many processes of this cgroup Linux has killed for memory; 0 where Linux does not say.
std::uint64_t out_of_memory_kills();
} // namespace xdist
