// How an agent is started from a node's own installation of the package, whose folder only its Python knows.
#pragma once

#include "text/strings.hpp"

namespace xdist
{
/// For `python -c`, with the agent's arguments after it. A module in the login folder must not stand in for ours.
inline constexpr const char* start_agent_code =
    "import sys; sys.path = [one for one in sys.path if one]; from xeus_distributed.node.start import main; main()";

/// Why that command ended on a node, from its exit code as a shell gives it and from what it wrote to stderr.
std::string explain_end_of_agent(const std::string& node, const std::string& python, int code, std::string_view errors);
/// The last line that has something in it.
std::string last_line(std::string_view text);
} // namespace xdist
