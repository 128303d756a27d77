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
    /// Empty where the endpoint is a private socket.
    std::string credentials;
    bool is_remote = false;
    int node = 0;
    std::string name;
    /// Where other nodes reach this one. It may be empty if the supervisor sees that.
    std::string address;
    /// Private to this agent, which removes it when it ends.
    fs::path folder;
    /// The agent ends when this process does.
    pid_t parent = 0;
};

/// What every launcher's agents have in common on another machine. It makes the folder.
agent_settings settings_on_node(int node);
/// The line that `agent_listener::listen_on_network` made.
std::string read_credentials();
} // namespace xdist
