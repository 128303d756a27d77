#include "launchers/agent_settings.hpp"

#include <iostream>

#include <unistd.h>

#include "platform/environment.hpp"
#include "platform/network.hpp"

namespace xdist
{
agent_settings settings_on_node(int node)
{
    agent_settings settings;
    settings.is_remote = true;
    settings.node = node;
    settings.name = host_name();
    settings.parent = ::getppid();
    // A TMPDIR that came from the notebook need not exist on this node.
    const auto temp = temp_folder(own_environment());
    settings.folder = make_private_folder(::access(temp.c_str(), W_OK) == 0 ? temp : "/tmp");
    return settings;
}

std::string read_credentials()
{
    std::string line;
    std::getline(std::cin, line);
    return line + '\n';
}
} // namespace xdist
