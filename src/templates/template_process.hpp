#pragma once

#include "platform/files.hpp"
#include "platform/process.hpp"

namespace xdist
{
/// A process that has a rank's command and environment, imports what ranks will need, and forks them on request.
/// Ending it leaves the ranks that it has forked alone.
class template_process
{
public:
    struct state
    {
        /// "starting", "importing" or "ready".
        std::string word;
        /// Why some of the imports are not ahead of time, or empty.
        std::string obstacle;
    };

    /// Orders can be sent to `path` at once. The process ends by itself after `life` without work.
    template_process(const std::string& agent_program, const strings& command, environment variables, fs::path path,
                     clock::duration life);
    template_process(const template_process&) = delete;
    template_process& operator=(const template_process&) = delete;
    ~template_process();

    const fs::path& path() const { return m_path; }
    pid_t pid() const { return m_pid; }
    /// False once the process has ended or been stopped, or a temp cleaner has taken its socket.
    bool can_serve() const;
    state read_state() const;

private:
    fs::path state_file() const { return m_path.string() + ".state"; }

    fs::path m_path;
    pid_t m_pid = 0;
};

/// What the agent's program does in its `template` mode: it gives the process a rank's surroundings, and then becomes
/// `command`.
[[noreturn]] void become_template(pid_t parent, char* const* command);
} // namespace xdist
