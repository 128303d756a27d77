#include "supervisor/nodes/node_table.hpp"

#include <algorithm>
#include <ranges>

#include "errors.hpp"

namespace xdist
{
node_table::node_table(const launcher& agents, outbox& outgoing, cell_options options, launch_plan plan)
    : m_launcher(agents), m_outbox(outgoing), m_options(std::move(options)), m_plan(std::move(plan)),
      m_nodes(static_cast<std::size_t>(agents.node_count()))
{
}

void node_table::heard_from(int index, time_point now)
{
    if (index < 0 || index >= size())
    {
        throw protocol_error(fmt::format("a message came from node {}, and the job has {}", index, size()));
    }
    m_nodes[static_cast<std::size_t>(index)].heard_at = now;
}

void node_table::on_hello(int index, const std::string& address, const from_agent::hello& hello)
{
    auto& facts = m_nodes.at(static_cast<std::size_t>(index)).facts;
    facts = hello;
    facts.address = hello.address.empty() ? address : hello.address;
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
    for (int index = 0; std::cmp_less(index, nodes_with_ports()); ++index)
    {
        m_outbox.send(index, to_agent::reserve_ports{.request = m_ports_request, .count = m_plan.port_count()});
    }
}

void node_table::on_ports(int index, const from_agent::ports& reserved)
{
    if (reserved.request != m_ports_request || std::cmp_not_equal(reserved.numbers.size(), m_plan.port_count()))
    {
        throw protocol_error("an agent reserved other ports than it was asked for");
    }
    m_ports[index] = reserved.numbers;
}

bool node_table::are_all_present() const
{
    return std::ranges::none_of(m_nodes, [](const node& one) { return one.facts.address.empty(); });
}

std::string node_table::host_of(int slot) const
{
    return is_remote() ? name_of(node_of(slot)) : "";
}

std::string node_table::name_of(int index) const
{
    return index < 0 || index >= size() ? "" : m_launcher.name_of(index, facts_of(index).name);
}

const std::string& node_table::address_of(int index) const
{
    // A node may be the notebook's own, which we see at an address that no other node can use.
    const auto is_loopback = [](const node& one) { return one.facts.address.starts_with("127."); };
    const auto& wanted = m_nodes.at(static_cast<std::size_t>(index));
    return is_loopback(wanted) && !std::ranges::all_of(m_nodes, is_loopback) ? wanted.facts.name : wanted.facts.address;
}

strings node_table::command_on(int index, const rank_program& program) const
{
    auto command = program.command;
    const auto& there = facts_of(index).installed;
    const auto& here = program.notebook;
    for (auto& word : command)
    {
        if (!there.python.empty() && word == here.python)
        {
            word = there.python;
        }
        else if (!there.python.empty() && word.starts_with(here.package + '/'))
        {
            word.replace(0, here.package.size(), there.package);
        }
    }
    return command;
}

environment node_table::variables_of(int slot, const std::string& run_id, const rank_program& program) const
{
    const int index = node_of(slot);
    const auto& facts = facts_of(index);
    auto plan = m_plan;
    if (is_remote() && plan.masks_gpus)
    {
        // Each node has its own names for its GPUs.
        plan = make_plan(m_options, facts.devices);
        plan.slots = m_plan.slots;
    }
    const bool is_alone = m_options.is_sweep() || size() == 1;
    const auto& ports = m_ports.at(is_alone ? index : 0);
    const auto first_port = static_cast<std::size_t>(m_plan.first_port_of(slot % m_plan.slots));
    const placement place{.node = is_alone ? 0 : index,
                          .nodes = is_alone ? 1 : size(),
                          .slot = slot % m_plan.slots,
                          .master_address = is_alone ? "127.0.0.1" : address_of(0),
                          .master_port = ports.at(first_port),
                          .second_port = ports.at(first_port + 1),
                          .tpu_ports = {ports.begin() + m_plan.rendezvous_ports(), ports.end()},
                          .run_id = run_id,
                          .restart_count = m_restart_count,
                          .interface = facts.interface};
    if (!is_remote())
    {
        return rank_variables(plan, place, program.variables);
    }
    auto inherited = program.carried;
    for (const auto& name : facts.variables)
    {
        inherited.try_emplace(name);
    }
    return with_overrides(program.carried, rank_variables(plan, place, inherited));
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
    return is_remote() && heard_at != never ? heard_at + agents_patience() + 5s : never;
}

clock::duration node_table::agents_patience() const
{
    // TCP may wait two minutes before it tries again, so riding out five takes seven.
    return m_options.background.empty() ? clock::duration(10s) : 7min;
}

time_point node_table::last_heard_at() const
{
    return std::ranges::max_element(m_nodes, {}, &node::heard_at)->heard_at;
}

std::string node_table::describe_loss() const
{
    const auto silent = std::ranges::min_element(m_nodes, {}, &node::heard_at);
    return fmt::format("node {} was lost: nothing has come from it for {} s, so it is down or the network to it is cut",
                       name_of(static_cast<int>(silent - m_nodes.begin())), (agents_patience() + 5s) / 1s);
}

/// Every node runs as many ranks as the node with the fewest GPUs can.
launch_plan node_table::common_plan() const
{
    const auto indices = std::views::iota(0, size());
    const int poorest = std::ranges::min(indices, {}, [&](int index) { return facts_of(index).devices.gpus.size(); });
    launch_plan plan;
    try
    {
        plan = make_plan(m_options, facts_of(poorest).devices);
    }
    catch (const usage_error& error)
    {
        throw usage_error(fmt::format("on node {}: {}", name_of(poorest), error.what()));
    }
    const int least = std::ranges::min(indices, {}, [&](int index) { return facts_of(index).cpus; });
    if (facts_of(least).cpus < plan.slots)
    {
        plan.notices.push_back(m_launcher.describe_cpu_shortage(name_of(least), facts_of(least).cpus, plan.slots));
    }
    return plan;
}
} // namespace xdist
