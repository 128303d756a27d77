#pragma once

#include "supervisor/supervisor.hpp"

namespace xdist
{
/// A heading, and a line for each process with its pid, device and memory.
std::string describe_job(const std::string& title, const supervisor& job);
/// A line for each GPU with its name and memory.
std::string describe_gpus(const inventory& devices);
} // namespace xdist
