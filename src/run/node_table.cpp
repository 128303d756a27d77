#include "run/node_table.hpp"

#include <algorithm>

#include "errors.hpp"

namespace xdist
{
void node_table::add(int index, const std::string& address, const json& hello)
{
    auto& one = m_nodes.at(static_cast<std::size_t>(index));
    one.present = true;
    one.name = hello.at("name");
    one.address = address;
    one.cpus = hello.value("cpus", 0);
    one.devices = hello.value("devices", inventory());
}

bool node_table::is_complete() const
{
    return std::ranges::all_of(m_nodes, &node::present);
}

strings node_table::names() const
{
    strings all;
    std::ranges::transform(m_nodes, std::back_inserter(all), &node::name);
    return all;
}

const std::string& node_table::master_address() const
{
    // The first node may be the notebook's own, which the core sees at an address that no other node can use.
    const auto is_loopback = [](const node& one) { return one.address.starts_with("127."); };
    const auto& first = m_nodes.front();
    return is_loopback(first) && !std::ranges::all_of(m_nodes, is_loopback) ? first.name : first.address;
}

const node_table::node* node_table::quietest() const
{
    const auto& found =
        *std::ranges::min_element(m_nodes, {}, [](const node& one) { return one.present ? one.heard_at : never; });
    return found.present ? &found : nullptr;
}

launch_plan node_table::common_plan(const cell_options& options) const
{
    const auto& poorest =
        *std::ranges::min_element(m_nodes, {}, [](const node& one) { return one.devices.gpus.size(); });
    launch_plan plan;
    try
    {
        plan = make_plan(options, poorest.devices);
    }
    catch (const usage_error& error)
    {
        throw usage_error(concat("on node ", poorest.name, ": ", error.what()));
    }
    if (const auto& least = *std::ranges::min_element(m_nodes, {}, &node::cpus); least.cpus < plan.slots)
    {
        plan.notices.push_back(concat("Slurm gave ", least.name, ' ',
                                      counted(static_cast<std::size_t>(least.cpus), "CPU"), " for ", plan.slots,
                                      " ranks; add --cpus-per-task to slurm="));
    }
    return plan;
}
} // namespace xdist
