#pragma once

#include <deque>
#include <optional>

#include "options/cell_options.hpp"
#include "platform/descriptor.hpp"
#include "platform/files.hpp"
#include "platform/process.hpp"
#include "wire/curve.hpp"
#include "wire/message.hpp"

namespace xdist
{
/// Starts a job's agents, here or through srun, and carries messages to and from them.
/// `send`, `wake` and `end_launcher` are for any thread that holds the job's lock; the rest is for the job's own.
class agent_link
{
public:
    /// Takes over `folder`. Throws if the agents cannot be started, and then leaves nothing behind.
    agent_link(const std::string& agent_program, const fs::path& folder, const cell_options& options,
               const environment& variables);
    agent_link(const agent_link&) = delete;
    agent_link& operator=(const agent_link&) = delete;
    ~agent_link();

    void send(int node, message outgoing);
    void wake() const { m_wakeup.set(); }
    void end_launcher(int signal) const;

    /// Sleeps until there is something to do. Call it without the lock.
    void wait(bool for_messages, time_point deadline);
    void flush();
    /// `address` is the sender's, as this machine sees it.
    std::optional<message> receive(int& node, std::string& address);
    /// Reads what the launcher printed. Has a value once it and all that it started are gone.
    std::optional<exit_status> check_launcher();
    const std::string& launcher_output() const { return m_launcher_output; }

private:
    strings listen_locally(const std::string& agent_program);
    strings listen_for_nodes(const std::string& agent_program, const cell_options& options,
                             const environment& variables);

    fs::path m_folder;
    zmq::context_t m_context;
    zmq::socket_t m_socket{m_context, zmq::socket_type::router};
    std::optional<curve_server> m_curve;
    std::deque<std::pair<int, message>> m_outbox;
    wakeup m_wakeup;
    pid_t m_launcher = 0;
    descriptor m_launcher_pipe;
    std::string m_launcher_output;
};
} // namespace xdist
