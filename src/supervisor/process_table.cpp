#include "supervisor/process_table.hpp"

#include <algorithm>
#include <ranges>

#include "errors.hpp"

namespace xdist
{
process_table::process_table(const node_table& nodes, outbox& outgoing, rank_program program, std::string run_id,
                             bool outlives_kernel)
    : m_nodes(nodes), m_outbox(outgoing), m_program(std::move(program)), m_run_id(std::move(run_id)),
      m_outlives_kernel(outlives_kernel)
{
}

int process_table::start_in(int slot)
{
    const int id = m_by_slot[slot] = m_next_id++;
    m_processes[id].slot = slot;
    const auto& plan = m_nodes.plan();
    const bool starts_often = plan.is_sweep || plan.most_restarts > 0;
    m_outbox.send(m_nodes.node_of(slot),
                  to_agent::spawn{.process = id,
                                  .command = m_nodes.command_on(m_nodes.node_of(slot), m_program),
                                  .variables = m_nodes.variables_of(slot, m_run_id, m_program),
                                  .template_path = m_program.templates.empty()
                                                       ? ""
                                                       : m_program.templates.at(static_cast<std::size_t>(slot)),
                                  .may_start_template = starts_often && m_program.why_cold.empty() && !plan.on_tpu,
                                  .slot = slot,
                                  .imports = m_program.imports,
                                  .outlives_kernel = m_outlives_kernel});
    return id;
}

int process_table::resident_of(int slot)
{
    return m_by_slot.contains(slot) ? m_by_slot[slot] : start_in(slot);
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
} // namespace xdist
