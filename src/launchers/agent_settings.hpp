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
    /// Where other nodes reach this node. May be empty if the supervisor can see the address itself.
    std::string address;
    /// A private folder, which the agent removes at its end.
    fs::path folder;
    /// The process whose end also ends the agent.
    pid_t parent = 0;
};

/// The settings that every launcher's agents share on another machine. Creates the agent's folder.
agent_settings settings_on_node(int node);
/// The line that `agent_listener::listen_on_network` made.
std::string read_credentials();
} // namespace xdist
