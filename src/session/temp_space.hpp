#pragma once

#include <map>

#include "platform/environment.hpp"
#include "platform/files.hpp"

namespace xdist
{
/// The kernel's private temp folders. Each has a guard process that removes it when the kernel ends, however it ends.
class temp_space
{
public:
    explicit temp_space(std::string agent_program) : m_agent_program(std::move(agent_program)) {}
    temp_space(const temp_space&) = delete;
    temp_space& operator=(const temp_space&) = delete;
    ~temp_space() { clear(); }

    void clear();
    /// A name, never given before, in the private folder under the TMPDIR of `variables`.
    fs::path new_path(const std::string& prefix, const environment& variables);

private:
    struct guarded_folder
    {
        fs::path path;
        pid_t guard = 0;
    };

    static void discard(const guarded_folder& folder);

    std::string m_agent_program;
    std::map<std::string, guarded_folder> m_by_parent;
    int m_names = 0;
};
} // namespace xdist
