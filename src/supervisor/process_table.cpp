#include "supervisor/process_table.hpp"

#include <algorithm>
#include <csignal>
#include <ranges>

#include "errors.hpp"

namespace xdist
{
process_table::process_table(const node_table& nodes, outbox& outgoing, rank_program program, std::string run_id)
    : m_nodes(nodes), m_outbox(outgoing), m_program(std::move(program)), m_run_id(std::move(run_id))
{
}

void process_table::prepare(int slot, const strings& imports)
{
    auto variables = m_nodes.variables_of(slot, m_run_id, m_program);
    if (!imports.empty())
    {
        variables["XEUS_DISTRIBUTED_IMPORTS"] = join(imports, " ");
        variables["XEUS_DISTRIBUTED_BUSY_FOLDER"] = m_program.busy_folder;
    }
    const int id = m_by_slot[slot] = m_next_id++;
    m_processes[id].slot = slot;
    m_outbox.send(m_nodes.node_of(slot),
                  to_agent::spawn{.process = id,
                                  .command = m_nodes.command_on(m_nodes.node_of(slot), m_program),
                                  .variables = std::move(variables)});
}

int process_table::take_from(int slot)
{
    if (!m_by_slot.contains(slot) || at(m_by_slot[slot]).ending)
    {
        prepare(slot, {});
    }
    return m_taken_from[slot] = m_by_slot.extract(slot).mapped();
}

int process_table::resident_of(int slot)
{
    if (!m_by_slot.contains(slot))
    {
        prepare(slot, {});
    }
    return m_by_slot[slot];
}

process_table::process& process_table::at(int id)
{
    const auto found = m_processes.find(id);
    if (found == m_processes.end())
    {
        throw protocol_error(fmt::format("a message is about process {}, which this job does not have", id));
    }
    return found->second;
}

std::map<int, std::vector<int>> process_table::by_node(const std::vector<int>& ids) const
{
    std::map<int, std::vector<int>> groups;
    for (const int id : ids)
    {
        groups[m_nodes.node_of(m_processes.at(id).slot)].push_back(id);
    }
    return groups;
}

void process_table::begin_cell(const std::vector<int>& ids, int data, double grace, const to_rank::run_cell& order)
{
    const auto bytes = to_rank::encode(order);
    for (const auto& [node, there] : by_node(ids))
    {
        m_outbox.send(node,
                      to_agent::begin_cell{
                          .processes = there, .data = data, .grace_seconds = static_cast<int>(grace), .order = bytes});
    }
}

void process_table::tell(const std::vector<int>& ids, const to_rank::message& order)
{
    for (const auto& [node, there] : by_node(ids))
    {
        m_outbox.send(node, to_agent::tell{.processes = there, .order = to_rank::encode(order)});
    }
}

void process_table::tell_all(const to_rank::message& order)
{
    const auto ids = std::views::keys(m_processes);
    tell({ids.begin(), ids.end()}, order);
}

void process_table::send_signal(const std::vector<int>& ids, int number)
{
    for (const auto& [node, there] : by_node(ids))
    {
        m_outbox.send(node, to_agent::send_signal{.processes = there, .number = number});
    }
}

void process_table::ping_all()
{
    const auto ids = std::views::keys(m_processes);
    m_unanswered = {ids.begin(), ids.end()};
    m_ping = m_outbox.new_request();
    tell_all(to_rank::ping{.request = m_ping});
}

void process_table::on_pong(int id, const from_rank::pong& answer)
{
    if (answer.request == m_ping)
    {
        m_unanswered.erase(id);
    }
}

bool process_table::have_all_answered() const
{
    return std::ranges::all_of(m_unanswered, [&](int id) { return m_processes.at(id).ending.has_value(); });
}

void process_table::kill_silent()
{
    for (const int id : m_unanswered)
    {
        if (at(id).imported)
        {
            send_signal({id}, SIGKILL);
        }
    }
}

void process_table::on_imports_failed(int id)
{
    // The rank will print all this again when the cell runs those imports.
    at(id).held = {};
    m_have_imports_failed = true;
}
} // namespace xdist
