#include "session/temp_space.hpp"

#include <csignal>

#include <unistd.h>

#include "platform/process.hpp"

namespace xdist
{
void temp_space::clear()
{
    for (const auto& [parent, folder] : m_by_parent)
    {
        discard(folder);
    }
    m_by_parent.clear();
}

void temp_space::discard(const guarded_folder& folder)
{
    remove_folder(folder.path);
    ::kill(folder.guard, SIGKILL);
    wait_for(folder.guard);
}

fs::path temp_space::new_path(const std::string& prefix, const environment& variables)
{
    const auto parent = temp_folder(variables);
    auto found = m_by_parent.find(parent);
    // Temp cleaners remove old folders from under a kernel that runs for days.
    if (found != m_by_parent.end() && !fs::exists(found->second.path))
    {
        discard(found->second);
        m_by_parent.erase(std::exchange(found, m_by_parent.end()));
    }
    if (found == m_by_parent.end())
    {
        guarded_folder folder{.path = make_private_folder(parent)};
        try
        {
            folder.guard =
                spawn({m_agent_program, "guard", std::to_string(::getpid()), folder.path}, variables, {-1, -1, -1});
        }
        catch (...)
        {
            remove_folder(folder.path);
            throw;
        }
        found = m_by_parent.emplace(parent, folder).first;
    }
    return found->second.path / fmt::format("{}{}", prefix, ++m_names);
}
} // namespace xdist
