#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "agent/rank_process.hpp"
#include "agent/relay.hpp"
#include "agent/rescue.hpp"
#include "devices/device_watch.hpp"
#include "launchers/agent_settings.hpp"
#include "messages/chunks.hpp"
#include "messages/sockets.hpp"
#include "platform/files.hpp"
#include "platform/network.hpp"
#include "platform/signals.hpp"
#include "templates/template_process.hpp"

namespace xdist
{
/// Runs one job's processes on one node for the supervisor. It decides nothing, except to let them save and end when it
/// loses the supervisor or is told to end.
class agent
{
public:
    explicit agent(agent_settings settings);
    agent(const agent&) = delete;
    agent& operator=(const agent&) = delete;
    /// Waits until the keepers have ended the forked ranks and all that those started.
    ~agent();
    /// Returns once the agent is told to stop, or is cut off. The caller ends the remaining processes.
    void serve();

private:
    time_point next_deadline() const;
    void wait_and_read();
    from_agent::hello describe_node() const;
    void serve_relay();
    void on_signals();
    void lose_supervisor();
    void begin_rescue(bool is_terminated);
    void hear_from_keeper(int id);
    void on_exit(int id, const exit_status& status, const std::string& error = "");
    /// Ends those of the processes that a template has yet to fork, as if the signal had killed them.
    void call_off(std::vector<int> ids, int signal);
    std::string own_template_for(const to_agent::spawn& wanted);
    void obey(const to_agent::welcome& command) { m_patience = std::chrono::seconds(command.patience_seconds); }
    static void obey(const to_agent::heartbeat& /*command*/) {}
    void obey(const to_agent::wind_down& /*command*/) { begin_rescue(false); }
    void obey(const to_agent::reserve_ports& command);
    void obey(const to_agent::spawn& command);
    void obey(const to_agent::begin_cell& command);
    void obey(const to_agent::tell& command);
    void obey(const to_agent::send_signal& command);
    void obey(const data_chunk& chunk);
    void obey(const to_agent::fetch& command);
    void obey(const to_agent::drop_data& command);
    void obey(const to_agent::open_relay& /*command*/) { send(m_relay.open()); }
    void obey(const to_agent::relay_to& command) { m_relay.connect(command); }
    void obey(const to_agent::measure_memory& command);
    void obey(const to_agent::stop& /*command*/) { m_stopping = true; }

    void forward_stream(int id, rank_process& process, std::size_t stream);
    void forward_streams(int id, rank_process& process);
    void forward_reports(int id, rank_process& process);
    void send(const from_agent::message& outgoing);
    void flush();
    std::vector<rank_process*> living(const std::vector<int>& ids);

    agent_settings m_settings;
    signal_queue m_signals{SIGCHLD, SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2, parent_signal};
    parent_watch m_parent;
    zmq::context_t m_context;
    zmq::socket_t m_supervisor{m_context, zmq::socket_type::dealer};
    zmq::socket_t m_disconnections{m_context, zmq::socket_type::pair};
    relay m_relay{m_context};
    std::deque<raw_message> m_outbox;

    std::map<int, rank_process> m_processes;
    /// The links to the keepers of ranks that have ended.
    std::vector<descriptor> m_keepers;
    /// By slot, for a job that starts many ranks and has no template from the kernel.
    std::map<int, template_process> m_templates;
    std::vector<port_reservation> m_ports;
    device_watch m_devices;
    /// The next three members are keyed by the request that brings the data.
    std::map<int, chunk_receiver> m_incoming;
    std::set<int> m_complete_or_dropped;
    std::map<int, std::shared_ptr<memory_file>> m_cell_data;
    std::string m_last_source;
    fs::path m_last_module;
    std::uint64_t m_memory_kills;

    time_point m_read_streams_at;
    time_point m_heartbeat_at = never;
    time_point m_answer_due;
    clock::duration m_patience{};
    bool m_stopping = false;

    /// The processes that have had a cell, and the `grace=` of the latest.
    std::set<int> m_ranks;
    clock::duration m_grace{};
    bool m_is_alone = false;
    int m_ending_signal = 0;
    std::optional<rescue> m_rescue;
};
} // namespace xdist
