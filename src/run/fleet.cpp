#include "run/fleet.hpp"

#include <csignal>
#include <ranges>

#include "errors.hpp"

namespace xdist
{
namespace
{
failure ending_of(const json& exited)
{
    failure ending;
    ending.summary = exited.value("error", "");
    ending.signal = exited.value("signal", 0);
    ending.out_of_memory = exited.value("out_of_memory", false);
    if (ending.signal == 0 && ending.summary.empty())
    {
        ending.exit_code = exited.at("code").get<int>();
    }
    return ending;
}

void hold(fleet::process& one, std::size_t stream, std::string_view bytes)
{
    if (one.held.empty() || one.held.back().first != stream || one.held.back().second.size() > 16 * limits::kib)
    {
        one.held.emplace_back(stream, "");
    }
    one.held.back().second += bytes;
    for (one.held_bytes += bytes.size(); one.held_bytes > limits::output_between_cells; one.held.pop_front())
    {
        one.held_bytes -= one.held.front().second.size();
        one.dropped_bytes += one.held.front().second.size();
    }
}

void map_results(run& current, int id, const std::function<std::string()>& path, time_point now)
{
    try
    {
        if (const auto complete = path(); !complete.empty())
        {
            current.on_results(id, std::make_shared<mapping>(complete), "", now);
        }
    }
    catch (const std::runtime_error& error)
    {
        current.on_results(id, nullptr, error.what(), now);
    }
}
} // namespace

fleet::fleet(agent_link& link, cell_options options, launch_context launch, launch_plan plan, std::string id)
    : m_link(link), m_options(std::move(options)), m_launch(std::move(launch)), m_plan(std::move(plan)),
      m_id(std::move(id)), m_nodes(static_cast<std::size_t>(m_options.nodes.value_or(1)))
{
}

void fleet::handle(int sender, const std::string& address, const message& incoming, run* current, time_point now)
{
    auto& from = m_nodes.at(static_cast<std::size_t>(sender));
    from.heard_at = now;
    const auto& type = incoming.type();
    if (type == "hello")
    {
        m_link.send(sender, {json{{"type", m_disbanding ? "stop" : "welcome"}}});
        on_hello(from, address, incoming.header);
    }
    else if (type == "ports")
    {
        m_ports = incoming.header.at("numbers").get<std::vector<int>>();
    }
    else if (type == "sample")
    {
        on_sample(incoming.header, current);
    }
    else if (const int id = incoming.header.value("id", -1); m_processes.contains(id))
    {
        on_process_news(id, incoming, current != nullptr && current->has_member(id) ? current : nullptr, now);
    }
}

void fleet::on_hello(node& sender, const std::string& address, const json& hello)
{
    sender.present = true;
    sender.name = hello.at("name");
    sender.address = address;
    sender.cpus = hello.value("cpus", 0);
    sender.devices = hello.value("devices", inventory());
    if (m_disbanding || !std::ranges::all_of(m_nodes, &node::present))
    {
        return;
    }
    if (m_options.on_slurm())
    {
        // Every node runs as many ranks as the one with the fewest GPUs can.
        const auto& poorest =
            *std::ranges::min_element(m_nodes, {}, [](const node& one) { return one.devices.gpus.size(); });
        try
        {
            m_plan = make_plan(m_options, poorest.devices);
        }
        catch (const usage_error& error)
        {
            throw usage_error(concat("on node ", poorest.name, ": ", error.what()));
        }
    }
    m_link.send(0, {json{{"type", "reserve"}, {"count", 2 * (m_plan.is_sweep ? m_plan.slots : 1)}}});
}

strings fleet::notices() const
{
    auto all = m_plan.notices;
    if (const auto& least = *std::ranges::min_element(m_nodes, {}, &node::cpus);
        m_options.on_slurm() && least.cpus < m_plan.slots)
    {
        all.push_back(concat("Slurm gave ", least.name, ' ', counted(static_cast<std::size_t>(least.cpus), "CPU"),
                             " for ", m_plan.slots, " ranks; add --cpus-per-task to slurm="));
    }
    return all;
}

void fleet::on_sample(const json& sample, run* current)
{
    std::optional<inventory> devices;
    for (const auto& entry : sample.at("memory"))
    {
        const auto found = m_processes.find(entry.at(0));
        if (found == m_processes.end())
        {
            continue;
        }
        auto& [id, one] = *found;
        one.memory = entry.at(1);
        if (current == nullptr)
        {
            continue;
        }
        std::uint64_t gpu_memory = 0;
        if (!m_plan.gpus.empty())
        {
            if (!devices)
            {
                devices = sample.contains("devices")
                              ? sample["devices"].get<inventory>()
                              : m_devices.latest(with_overrides(m_launch.variables, m_options.env));
            }
            const auto own = m_options.gpus
                                 ? m_options.gpus->at(static_cast<std::size_t>(one.slot) % m_plan.gpus.size())
                                 : one.slot % static_cast<int>(m_plan.gpus.size());
            gpu_memory =
                std::cmp_less(own, devices->gpus.size()) ? devices->gpus[static_cast<std::size_t>(own)].used_memory : 0;
        }
        current->on_sample(id, one.memory, gpu_memory);
    }
}

void fleet::on_process_news(int id, const message& incoming, run* listener, time_point now)
{
    auto& one = m_processes.at(id);
    const auto& type = incoming.type();
    if (type == "output")
    {
        const std::size_t stream = incoming.header.at("stream");
        if (listener != nullptr)
        {
            listener->on_output(id, stream, incoming.body.to_string_view(), now);
        }
        else
        {
            hold(one, stream, incoming.body.to_string_view());
        }
    }
    else if (type == "spawned")
    {
        one.pid = incoming.header.at("pid");
        if (listener != nullptr)
        {
            listener->on_spawned(id, one.pid);
        }
    }
    else if (type == "report")
    {
        on_report(id, decode(incoming.body.to_string_view()), listener, now);
    }
    else if (type == "exited")
    {
        const auto ending = ending_of(incoming.header);
        one.ending = ending;
        if (listener != nullptr && m_plan.is_sweep)
        {
            m_processes.erase(id);
        }
        if (listener != nullptr)
        {
            listener->on_exit(id, ending, now);
        }
    }
    else if (type == "unfetched" && listener != nullptr)
    {
        listener->on_results(id, nullptr, incoming.header.at("error"), now);
    }
    else if (type == "chunk" && listener != nullptr)
    {
        std::shared_ptr<memory_file> file;
        map_results(
            *listener, id,
            [&]
            {
                file = one.results.add(incoming);
                return file ? file->path() : "";
            },
            now);
    }
}

void fleet::on_report(int id, const json& report, run* listener, time_point now)
{
    auto& one = m_processes.at(id);
    if (report.at("type") == "ready")
    {
        one.imported = report.at("imported").get<strings>();
    }
    else if (report.at("type") == "present")
    {
        one.owes_answer = false;
    }
    else if (report.at("type") == "spoilt")
    {
        // It starts again without its imports, and will print all this again when the cell runs them.
        one.held.clear();
        one.held_bytes = 0;
        m_spoilt = true;
    }
    else if (listener != nullptr)
    {
        listener->on_report(id, report, now);
    }
}

void fleet::deliver_held(run& current, time_point now)
{
    for (const auto& [id, path] : std::exchange(m_to_map, {}))
    {
        map_results(current, id, [&] { return path; }, now);
    }
    for (const int id : std::exchange(m_handed_out, {}))
    {
        auto& one = m_processes.at(id);
        current.on_spawned(id, one.pid);
        if (const auto dropped = std::exchange(one.dropped_bytes, 0))
        {
            current.notice(
                concat("a rank printed too much between cells; the first ", format_bytes(dropped), " were dropped"));
        }
        for (const auto& [stream, bytes] : std::exchange(one.held, {}))
        {
            current.on_output(id, stream, bytes, now);
        }
        one.held_bytes = 0;
        if (one.ending)
        {
            current.on_exit(id, *one.ending, now);
        }
    }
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
        plan = make_plan(m_options, m_nodes.at(static_cast<std::size_t>(one.node)).devices);
        plan.slots = m_plan.slots;
    }
    const auto first_port = static_cast<std::size_t>(m_plan.is_sweep ? 2 * slot : 0);
    // The first node may be the notebook's own, which the core sees at an address that no other node can use.
    const bool by_name =
        m_nodes[0].address.starts_with("127.") &&
        std::ranges::any_of(m_nodes, [](const node& other) { return !other.address.starts_with("127."); });
    const placement place{.node = one.node,
                          .nodes = static_cast<int>(m_nodes.size()),
                          .slot = one.slot,
                          .master_address = by_name ? m_nodes[0].name : m_nodes[0].address,
                          .master_port = m_ports.at(first_port),
                          .second_port = m_ports.at(first_port + 1),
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
    auto order = request.order;
    order.update(extra);
    order.update({{"type", "cell"}, {"module", request.module}});
    if (!m_options.on_slurm())
    {
        order["payload"] = request.payload->path();
    }
    else if (!std::exchange(m_payload_sent, true))
    {
        const auto data = std::make_shared<mapping>(request.payload->path());
        for (int index = 0; std::cmp_less(index, m_nodes.size()); ++index)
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
    if (!std::ranges::all_of(m_nodes, &node::present))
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
    for (int index = 0; std::cmp_less(index, m_nodes.size()); ++index)
    {
        m_link.send(index, {header});
    }
}
} // namespace xdist
