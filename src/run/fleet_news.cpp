// What the agents tell a fleet.
#include "run/fleet.hpp"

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

void fleet::handle(int sender, const std::string& address, const message& incoming, run* current, time_point now)
{
    m_nodes.heard_from(sender, now);
    const auto& type = incoming.type();
    if (type == "hello")
    {
        on_hello(sender, address, incoming.header);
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

void fleet::on_hello(int sender, const std::string& address, const json& hello)
{
    m_link.send(sender, {json{{"type", m_disbanding ? "stop" : "welcome"}}});
    m_nodes.add(sender, address, hello);
    if (m_disbanding || !m_nodes.is_complete())
    {
        return;
    }
    if (m_options.on_slurm())
    {
        m_plan = m_nodes.common_plan(m_options);
    }
    m_link.send(0, {json{{"type", "reserve"}, {"count", m_plan.port_count()}}});
}

void fleet::on_sample(const json& sample, run* current)
{
    inventory devices;
    if (current != nullptr && !m_plan.gpus.empty())
    {
        devices = sample.contains("devices") ? sample["devices"].get<inventory>()
                                             : m_devices.latest(with_overrides(m_launch.variables, m_options.env));
    }
    for (const auto& entry : sample.at("memory"))
    {
        const auto found = m_processes.find(entry.at(0));
        if (found == m_processes.end())
        {
            continue;
        }
        auto& [id, one] = *found;
        one.memory = entry.at(1);
        if (current != nullptr)
        {
            current->on_sample(id, one.memory, gpu_memory_of(one.slot, devices));
        }
    }
}

std::uint64_t fleet::gpu_memory_of(int slot, const inventory& devices) const
{
    if (m_plan.gpus.empty())
    {
        return 0;
    }
    const auto chosen = static_cast<std::size_t>(slot) % m_plan.gpus.size();
    const auto visible = m_options.gpus ? static_cast<std::size_t>(m_options.gpus->at(chosen)) : chosen;
    return visible < devices.gpus.size() ? devices.gpus[visible].used_memory : 0;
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
            one.held.add(stream, incoming.body.to_string_view());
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
        one.held = {};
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
        const auto held = std::exchange(one.held, {});
        if (held.dropped() > 0)
        {
            current.notice(concat("a rank printed too much between cells; the first ", format_bytes(held.dropped()),
                                  " were dropped"));
        }
        for (const auto& [stream, bytes] : held.pieces())
        {
            current.on_output(id, stream, bytes, now);
        }
        if (one.ending)
        {
            current.on_exit(id, *one.ending, now);
        }
    }
}

} // namespace xdist
