#pragma once

#include "run/fleet.hpp"

namespace xdist
{
/// A heading, and a line for each process with its pid, device and memory.
std::string describe_fleet(const std::string& title, const fleet& processes);
/// A line for each GPU with its name and memory.
std::string describe_gpus(const inventory& devices);
} // namespace xdist
