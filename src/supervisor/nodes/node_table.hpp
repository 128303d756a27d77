#pragma once

#include "devices/device_watch.hpp"
#include "launchers/launcher.hpp"
#include "plan/launch_plan.hpp"
#include "supervisor/outbox.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
/// The machines of one job as their agents describe them, and which slot is where. Slots are numbered across nodes.
class node_table
{
public:
    /// `plan` is used on this machine. For remote nodes the plan is made from their reports.
    node_table(const launcher& agents, outbox& outgoing, cell_options options, launch_plan plan);

    /// After the last node's hello, plans the ranks and asks for ports. Throws `usage_error` if a node cannot run them.
    void on_hello(int index, const std::string& address, const from_agent::hello& hello);
    void on_ports(int index, const from_agent::ports& reserved);
    /// Asks for new ports, so that no rank can meet what is left of the last attempt. `is_ready` waits for them.
    void restart();
    int restart_count() const { return m_restart_count; }
    void heard_from(int index, time_point now);

    bool are_all_present() const;
    /// Whether ranks can start.
    bool is_ready() const { return m_ports.size() == nodes_with_ports(); }
    bool is_remote() const { return m_launcher.is_remote(); }
    int size() const { return static_cast<int>(m_nodes.size()); }
    const launch_plan& plan() const { return m_plan; }
    int slot_count() const { return m_plan.slots * size(); }
    int node_of(int slot) const { return slot / m_plan.slots; }
    /// Empty on this machine.
    std::string host_of(int slot) const;
    std::string device_of(int slot) const { return m_plan.device_of(slot % m_plan.slots); }
    /// Returns "" for a node that is not known.
    std::string name_of(int index) const;
    /// Where the other nodes reach the node.
    const std::string& address_of(int index) const;
    strings command_on(int index, const rank_program& program) const;
    /// What the slot's process gets on top of what it inherits from its agent.
    environment variables_of(int slot, const std::string& run_id, const rank_program& program) const;

    /// The GPUs of the node that sent `measured`. The supervisor measures local GPUs itself, which keeps a local agent
    /// small. The answer may be a second old, since the driver is asked in the background.
    inventory devices_of(const from_agent::memory_use& measured, const environment& variables);
    std::uint64_t gpu_memory_of(int slot, const inventory& devices) const;

    /// When the node that has been silent longest counts as lost, and the error for that loss.
    time_point lost_at() const;
    std::string describe_loss() const;
    /// How long remote agents go on without a message. They give up before they count as lost here.
    clock::duration agents_patience() const;
    /// Only once all are present.
    time_point last_heard_at() const;

private:
    struct node
    {
        from_agent::hello facts;
        /// `heard_at` is `never` until the node has said hello.
        time_point heard_at = never;
    };

    void reserve_ports();
    const from_agent::hello& facts_of(int index) const { return m_nodes.at(static_cast<std::size_t>(index)).facts; }
    /// A sweep's trials each meet on their own node. The ranks of any other cell meet on the first node.
    std::size_t nodes_with_ports() const { return m_options.is_sweep() ? m_nodes.size() : 1; }
    launch_plan common_plan() const;

    const launcher& m_launcher;
    outbox& m_outbox;
    cell_options m_options;
    launch_plan m_plan;
    std::vector<node> m_nodes;
    int m_restart_count = 0;
    int m_ports_request = 0;
    std::map<int, std::vector<int>> m_ports;
    device_watch m_own_devices;
};
} // namespace xdist
