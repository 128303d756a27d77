#pragma once

#include <deque>
#include <map>
#include <optional>

#include "agent/rank_process.hpp"
#include "devices/device_watch.hpp"
#include "platform/files.hpp"
#include "platform/network.hpp"
#include "platform/signals.hpp"
#include "wire/blob.hpp"

namespace xdist
{
struct agent_settings
{
    std::string endpoint;
    /// Empty for an agent on the kernel's machine.
    std::string credentials;
    int node = 0;
    std::string name;
    fs::path folder;
    pid_t parent = 0;

    bool is_remote() const { return !credentials.empty(); }
};

/// Runs one job's processes on one node for the core. It decides nothing, except to end them all
/// when it loses the core.
class agent
{
public:
    explicit agent(agent_settings settings);
    /// Returns once told to stop, or cut off. The caller ends what is left.
    void serve();

private:
    void wait_and_read();
    void on_signals();
    void on_exit(const exit_status& status);
    void obey(const message& command);
    void start_process(const json& command);
    void begin_cell(const message& command);
    static void signal_process(const rank_process& process, const json& command);
    void reserve_ports(std::size_t count);
    void send_sample();
    void send_results(const json& command);

    void forward_stream(int id, rank_process& process, std::size_t stream);
    void forward_streams(int id, rank_process& process);
    void forward_reports(int id, rank_process& process);
    void send(message outgoing) { m_outbox.push_back(std::move(outgoing)); }
    void flush();
    std::vector<rank_process*> addressed(const json& command);

    agent_settings m_settings;
    signal_queue m_signals{SIGCHLD, SIGTERM, SIGHUP, SIGINT, parent_signal};
    parent_watch m_parent;
    zmq::context_t m_context;
    zmq::socket_t m_core{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_disconnections{m_context, zmq::socket_type::pair};
    std::deque<message> m_outbox;

    std::map<int, rank_process> m_processes;
    std::vector<port_reservation> m_ports;
    device_watch m_devices;
    blob_receiver m_incoming;
    std::shared_ptr<memory_file> m_payload;
    std::uint64_t m_memory_kills;

    time_point m_read_streams_at;
    time_point m_heartbeat_at = never;
    time_point m_answer_due;
    bool m_stopping = false;
};
} // namespace xdist
