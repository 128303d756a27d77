#include "supervisor/node_table.hpp"

#include <algorithm>

#include "errors.hpp"

namespace xdist
{
namespace
{
constexpr auto node_silence_limit = 15s;
} // namespace

node_table::node_table(const launcher& agents, outbox& outgoing, cell_options options, launch_plan plan)
    : m_launcher(agents), m_outbox(outgoing), m_options(std::move(options)), m_plan(std::move(plan)),
      m_nodes(static_cast<std::size_t>(agents.node_count()))
{
}

void node_table::heard_from(int index, time_point now)
{
    if (index < 0 || index >= size())
    {
        throw protocol_error(concat("a message came from node ", index, ", and the job has ", size()));
    }
    m_nodes[static_cast<std::size_t>(index)].heard_at = now;
}

void node_table::on_hello(int index, const std::string& address, const from_agent::hello& hello)
{
    auto& one = m_nodes.at(static_cast<std::size_t>(index));
    one.name = hello.name;
    one.address = address;
    one.cpus = hello.cpus;
    one.devices = hello.devices;
    if (!are_all_present())
    {
        return;
    }
    if (is_remote())
    {
        m_plan = common_plan();
    }
    reserve_ports();
}

void node_table::restart()
{
    ++m_restart_count;
    m_ports.clear();
    reserve_ports();
}

void node_table::reserve_ports()
{
    m_ports_request = m_outbox.new_request();
    m_outbox.send(0, to_agent::reserve_ports{.request = m_ports_request, .count = m_plan.port_count()});
}

void node_table::on_ports(const from_agent::ports& reserved)
{
    if (reserved.request != m_ports_request || std::cmp_not_equal(reserved.numbers.size(), m_plan.port_count()))
    {
        throw protocol_error("an agent reserved other ports than it was asked for");
    }
    m_ports = reserved.numbers;
}

bool node_table::are_all_present() const
{
    return std::ranges::none_of(m_nodes, [](const node& one) { return one.address.empty(); });
}

std::string node_table::host_of(int slot) const
{
    return is_remote() ? m_nodes.at(static_cast<std::size_t>(node_of(slot))).name : "";
}

environment node_table::variables_of(int slot, const std::string& run_id, const environment& inherited) const
{
    auto plan = m_plan;
    if (is_remote() && plan.masks_gpus)
    {
        // Each node has its own names for its GPUs.
        plan = make_plan(m_options, m_nodes.at(static_cast<std::size_t>(node_of(slot))).devices);
        plan.slots = m_plan.slots;
    }
    const auto first_port = static_cast<std::size_t>(m_plan.first_port_of(slot));
    const placement place{.node = node_of(slot),
                          .nodes = size(),
                          .slot = slot % m_plan.slots,
                          .master_address = master_address(),
                          .master_port = m_ports.at(first_port),
                          .second_port = m_ports.at(first_port + 1),
                          .tpu_ports = {m_ports.begin() + m_plan.rendezvous_ports(), m_ports.end()},
                          .run_id = run_id,
                          .restart_count = m_restart_count};
    return rank_variables(plan, place, inherited);
}

inventory node_table::devices_of(const from_agent::memory_use& measured, const environment& variables)
{
    return is_remote() || m_plan.gpus.empty() ? measured.devices
                                              : m_own_devices.latest(with_overrides(variables, m_options.env));
}

std::uint64_t node_table::gpu_memory_of(int slot, const inventory& devices) const
{
    if (m_plan.gpus.empty())
    {
        return 0;
    }
    const auto chosen = static_cast<std::size_t>(slot % m_plan.slots) % m_plan.gpus.size();
    const auto visible = m_options.gpus ? static_cast<std::size_t>(m_options.gpus->at(chosen)) : chosen;
    return visible < devices.gpus.size() ? devices.gpus[visible].used_memory : 0;
}

time_point node_table::lost_at() const
{
    const auto heard_at = std::ranges::min_element(m_nodes, {}, &node::heard_at)->heard_at;
    return is_remote() && heard_at != never ? heard_at + node_silence_limit : never;
}

std::string node_table::describe_loss() const
{
    return concat("node ", std::ranges::min_element(m_nodes, {}, &node::heard_at)->name,
                  " was lost: nothing has come from it for ", node_silence_limit / 1s,
                  " s, so it is down or the network to it is cut");
}

const std::string& node_table::master_address() const
{
    // The first node may be the notebook's own, which we see at an address that no other node can use.
    const auto is_loopback = [](const node& one) { return one.address.starts_with("127."); };
    const auto& first = m_nodes.front();
    return is_loopback(first) && !std::ranges::all_of(m_nodes, is_loopback) ? first.name : first.address;
}

/// Every node runs as many ranks as the one with the fewest GPUs can.
launch_plan node_table::common_plan() const
{
    const auto& poorest =
        *std::ranges::min_element(m_nodes, {}, [](const node& one) { return one.devices.gpus.size(); });
    launch_plan plan;
    try
    {
        plan = make_plan(m_options, poorest.devices);
    }
    catch (const usage_error& error)
    {
        throw usage_error(concat("on node ", poorest.name, ": ", error.what()));
    }
    const auto& least = *std::ranges::min_element(m_nodes, {}, &node::cpus);
    if (least.cpus < plan.slots)
    {
        plan.notices.push_back(m_launcher.describe_cpu_shortage(least.name, least.cpus, plan.slots));
    }
    return plan;
}
} // namespace xdist
