// The ssh launcher's one process, which runs an ssh for each host and joins each ssh to the supervisor's socket.
#pragma once

#include "text/strings.hpp"

namespace xdist
{
/// An agent writes this line before its first message. Earlier text is from the user's login scripts.
inline constexpr std::string_view agent_has_begun = "xeus-distributed-has-begun\n";

struct tunnel_settings
{
    std::string socket;
    std::string python;
    std::string ssh;
};

/// Returns once every agent has ended in good order. If an agent fails, prints why and ends the process.
void run_tunnels(const tunnel_settings& settings, const strings& hosts);
} // namespace xdist
