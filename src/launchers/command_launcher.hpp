#pragma once

#include "launchers/launcher.hpp"
#include "platform/descriptor.hpp"
#include "platform/process.hpp"

namespace xdist
{
/// The base of launchers whose agents all live and die with one command on this machine.
class command_launcher : public launcher
{
public:
    ~command_launcher() override;

    void send_signal(int number) final;
    int descriptor_to_watch() const final { return m_pipe.get(); }
    std::optional<launcher_exit> check() final;

protected:
    /// Starts the command with `input` on its standard input. The command must outlast its agents and their ranks.
    void run(const strings& command, const environment& variables, std::string_view input);
    /// Like `run`, but under a guard, which ends the command and removes the job's folder if this process dies.
    void run_guarded(const start_settings& settings, const strings& command, const environment& variables,
                     std::string_view input);
    /// The end of what the command has printed.
    std::string_view output() const { return m_output; }

private:
    virtual launcher_exit explain(const exit_status& status) const = 0;

    pid_t m_pid = 0;
    descriptor m_pipe;
    std::string m_output;
};
} // namespace xdist
