// How an agent is started from the package in a node's own Python, whose folder only that Python knows.
#pragma once

#include "text/strings.hpp"

namespace xdist
{
/// Code for `python -c`, before the agent's arguments. A module in the login folder must not shadow our package.
inline constexpr const char* start_agent_code =
    "import sys; sys.path = [one for one in sys.path if one]; from xeus_distributed.node.start import main; main()";

/// Why `start_agent_code` ended on a node, from its stderr and its exit code as a shell gives it.
std::string explain_end_of_agent(const std::string& node, const std::string& python, int code, std::string_view errors);
/// The last line that is not blank.
std::string last_line(std::string_view text);
} // namespace xdist
