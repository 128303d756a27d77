#pragma once

#include <string>

#include <sys/types.h>

#include "platform/files.hpp"

namespace xdist
{
/// What a launcher tells each agent.
struct agent_settings
{
    std::string endpoint;
    /// Empty for an agent on the supervisor's machine.
    std::string credentials;
    int node = 0;
    std::string name;
    /// Private to this agent, which removes it when it ends.
    fs::path folder;
    /// The agent ends when this process does.
    pid_t parent = 0;

    bool is_remote() const { return !credentials.empty(); }
};
} // namespace xdist
