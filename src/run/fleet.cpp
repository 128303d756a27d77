// What a fleet asks of the agents. fleet_news.cpp takes their answers.
#include "run/fleet.hpp"

#include <csignal>
#include <ranges>

namespace xdist
{
fleet::fleet(agent_link& link, cell_options options, launch_context launch, launch_plan plan, std::string id)
    : m_link(link), m_options(std::move(options)), m_launch(std::move(launch)), m_plan(std::move(plan)),
      m_id(std::move(id)), m_nodes(m_options.nodes.value_or(1))
{
}

int fleet::spawn(int slot, const strings& imports)
{
    const int id = m_next_process++;
    auto& one = m_processes[id];
    one.node = slot / m_plan.slots;
    one.slot = slot % m_plan.slots;
    auto plan = m_plan;
    if (m_options.on_slurm() && plan.masks_gpus)
    {
        plan = make_plan(m_options, m_nodes.at(one.node).devices);
        plan.slots = m_plan.slots;
    }
    const auto first_port = static_cast<std::size_t>(m_plan.is_sweep ? 2 * slot : 0);
    const placement place{.node = one.node,
                          .nodes = m_nodes.size(),
                          .slot = one.slot,
                          .master_address = m_nodes.master_address(),
                          .master_port = m_ports.at(first_port),
                          .second_port = m_ports.at(first_port + 1),
                          .tpu_ports = {m_ports.begin() + m_plan.rendezvous_ports(), m_ports.end()},
                          .run_id = m_id};
    auto variables = rank_variables(plan, place, m_launch.variables);
    if (!imports.empty())
    {
        variables["XEUS_DISTRIBUTED_IMPORTS"] = join(imports, " ");
    }
    m_link.send(one.node,
                {json{{"type", "spawn"}, {"id", id}, {"command", m_launch.command}, {"variables", variables}}});
    return id;
}

void fleet::stand_by()
{
    for (int slot = 0; slot < m_plan.slots; ++slot)
    {
        m_by_slot[slot] = spawn(slot, m_launch.imports);
    }
}

void fleet::call_roll()
{
    for (auto& [id, one] : m_processes)
    {
        one.owes_answer = true;
    }
    tell_all({{"type", "roll_call"}});
}

void fleet::tell_all(const json& order)
{
    const auto ids = std::views::keys(m_processes);
    tell({ids.begin(), ids.end()}, order);
}

void fleet::give_up_on_absent()
{
    for (const auto& [id, one] : m_processes)
    {
        if (one.owes_answer && one.imported)
        {
            signal({id}, SIGKILL);
        }
    }
}

bool fleet::has_all_answered() const
{
    return std::ranges::all_of(m_processes,
                               [](const auto& entry) { return !entry.second.owes_answer || entry.second.ending; });
}

int fleet::process_for(int slot, bool more)
{
    // A group's dead rank is reported, never replaced.
    if (!m_by_slot.contains(slot) || (m_options.group.empty() && m_processes.at(m_by_slot[slot]).ending))
    {
        m_by_slot[slot] = spawn(slot, {});
    }
    const int id = m_by_slot[slot];
    m_handed_out.push_back(id);
    if (m_plan.is_sweep)
    {
        m_by_slot.erase(slot);
    }
    if (more && !m_prefetch.empty() && !m_spoilt)
    {
        m_by_slot[slot] = spawn(slot, m_prefetch);
    }
    return id;
}

void fleet::begin(const std::vector<int>& processes, const cell_request& request, const json& extra)
{
    if (request.module.empty() || processes.empty())
    {
        return;
    }
    auto order = extra;
    order.update({{"type", "cell"}, {"module", request.module}, {"header", request.header}});
    if (request.payload && !m_options.on_slurm())
    {
        order["payload"] = request.payload->path();
    }
    else if (request.payload && !std::exchange(m_payload_sent, true))
    {
        const auto data = std::make_shared<mapping>(request.payload->path());
        for (int index = 0; index < m_nodes.size(); ++index)
        {
            for (auto& chunk : blob_chunks(data, -1))
            {
                m_link.send(index, std::move(chunk));
            }
        }
    }
    send_to(processes, {{"type", "begin"}, {"order", order}}, request.source);
}

void fleet::forget_payload()
{
    if (std::exchange(m_payload_sent, false))
    {
        broadcast({{"type", "forget"}});
    }
}

void fleet::tell(const std::vector<int>& processes, const json& order)
{
    send_to(processes, {{"type", "tell"}, {"order", order}});
}

void fleet::signal(const std::vector<int>& processes, int number)
{
    send_to(processes, {{"type", "signal"}, {"number", number}});
}

void fleet::fetch(int id, const std::string& path)
{
    if (m_options.on_slurm())
    {
        m_link.send(m_processes.at(id).node, {json{{"type", "fetch"}, {"id", id}, {"path", path}}});
    }
    else
    {
        m_to_map.emplace_back(id, path);
    }
}

void fleet::sample()
{
    broadcast({{"type", "sample"}});
}

void fleet::disband()
{
    if (std::exchange(m_disbanding, true))
    {
        return;
    }
    broadcast({{"type", "stop"}});
    // An agent that has not spoken yet cannot be told. This also takes a job out of Slurm's queue.
    if (!m_nodes.is_complete())
    {
        m_link.end_launcher(SIGTERM);
    }
}

void fleet::send_to(const std::vector<int>& processes, json header, std::string_view body)
{
    std::map<int, std::vector<int>> by_node;
    for (const int id : processes)
    {
        by_node[m_processes.at(id).node].push_back(id);
    }
    for (const auto& [index, ids] : by_node)
    {
        header["ids"] = ids;
        m_link.send(index, {header, body});
    }
}

void fleet::broadcast(const json& header)
{
    for (int index = 0; index < m_nodes.size(); ++index)
    {
        m_link.send(index, {header});
    }
}
} // namespace xdist
