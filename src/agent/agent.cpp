#include "agent/agent.hpp"

#include <algorithm>

#include "devices/inventory.hpp"
#include "limits.hpp"
#include "platform/memory.hpp"
#include "wire/curve.hpp"

namespace xdist
{
namespace
{
constexpr auto heartbeat_interval = 3s;
// Shorter than the core's, which ends in srun killing us before we can clean up.
constexpr auto silence_limit = 10s;
constexpr int queued_messages = 32;
} // namespace

agent::agent(agent_settings settings)
    : m_settings(std::move(settings)), m_parent(m_settings.parent), m_memory_kills(out_of_memory_kills()),
      m_answer_due(clock::now() + silence_limit)
{
    adopt_orphans();
    m_core.set(zmq::sockopt::routing_id, std::to_string(m_settings.node));
    m_core.set(zmq::sockopt::sndhwm, queued_messages);
    m_core.set(zmq::sockopt::rcvhwm, queued_messages);
    m_core.set(zmq::sockopt::linger, 0);
    m_disconnections.set(zmq::sockopt::linger, 0);
    json hello{{"type", "hello"}, {"name", m_settings.name}};
    if (m_settings.is_remote())
    {
        use_credentials(m_core, m_settings.credentials);
        m_core.set(zmq::sockopt::heartbeat_ivl, static_cast<int>(heartbeat_interval / 1ms));
        m_core.set(zmq::sockopt::heartbeat_timeout, static_cast<int>(silence_limit / 1ms));
        m_heartbeat_at = clock::now();
        hello["cpus"] = usable_cpus();
        hello["devices"] = discover_devices(own_environment());
    }
    zmq_socket_monitor(m_core.handle(), "inproc://disconnections", ZMQ_EVENT_DISCONNECTED);
    m_disconnections.connect("inproc://disconnections");
    m_core.connect(m_settings.endpoint);
    send({hello});
}

void agent::serve()
{
    while (!m_stopping && !m_parent.lost())
    {
        if (clock::now() >= m_answer_due)
        {
            throw std::runtime_error("cannot reach the notebook at " + m_settings.endpoint +
                                     "; set XEUS_DISTRIBUTED_ADDRESS there to an address that this node can reach");
        }
        if (clock::now() >= m_heartbeat_at)
        {
            send({json{{"type", "alive"}}});
            m_heartbeat_at = clock::now() + heartbeat_interval;
        }
        flush();
        wait_and_read();
        while (const auto command = try_receive(m_core))
        {
            obey(*command);
        }
    }
}

void agent::wait_and_read()
{
    // While the core is behind nothing is read, so ranks block in their writes and no queue grows.
    const bool reading = m_outbox.empty();
    const bool resting = clock::now() < m_read_streams_at;
    std::vector<zmq::pollitem_t> items{
        {m_core.handle(), 0, static_cast<short>(reading ? ZMQ_POLLIN : ZMQ_POLLIN | ZMQ_POLLOUT), 0},
        {m_disconnections.handle(), 0, ZMQ_POLLIN, 0},
        {nullptr, m_signals.get(), ZMQ_POLLIN, 0}};
    const auto first_process_item = items.size();
    for (const auto& [id, process] : m_processes)
    {
        const auto wanted = static_cast<short>((reading ? ZMQ_POLLIN : 0) | (process.has_untold() ? ZMQ_POLLOUT : 0));
        items.push_back({nullptr, wanted == 0 ? -1 : process.control(), wanted, 0});
        for (std::size_t stream = 0; stream < rank_process::stream_count; ++stream)
        {
            items.push_back({nullptr, reading && !resting ? process.stream(stream) : -1, ZMQ_POLLIN, 0});
        }
    }
    zmq::poll(items, time_until(std::min({resting ? m_read_streams_at : never, m_heartbeat_at, m_answer_due})));

    auto item = items.begin() + static_cast<std::ptrdiff_t>(first_process_item);
    for (auto& [id, process] : m_processes)
    {
        if ((item++)->revents != 0)
        {
            if (process.has_untold())
            {
                process.keep_telling();
            }
            forward_reports(id, process);
        }
        for (std::size_t stream = 0; stream < rank_process::stream_count; ++stream)
        {
            if ((item++)->revents != 0)
            {
                forward_stream(id, process, stream);
            }
        }
    }
    if (items[1].revents != 0)
    {
        m_stopping = true;
    }
    if (items[2].revents != 0)
    {
        on_signals();
    }
}

void agent::on_signals()
{
    for (const int number : m_signals.take())
    {
        if (number != SIGCHLD && number != parent_signal)
        {
            throw std::runtime_error("ended by " + signal_name(number));
        }
    }
    while (const auto status = reap_any())
    {
        on_exit(*status);
    }
}

void agent::on_exit(const exit_status& status)
{
    const auto found = std::ranges::find(m_processes, status.pid, [](const auto& entry) { return entry.second.pid(); });
    if (found == m_processes.end())
    {
        return;
    }
    auto& [id, process] = *found;
    // Its children may hold the pipes open for ever, so take what is there and do not wait for their end.
    ::kill(-status.pid, SIGTERM);
    forward_reports(id, process);
    forward_streams(id, process);
    const bool out_of_memory = status.signal == SIGKILL && out_of_memory_kills() > m_memory_kills;
    m_memory_kills += out_of_memory ? 1 : 0;
    send({json{{"type", "exited"},
               {"id", id},
               {"code", status.code},
               {"signal", status.signal},
               {"out_of_memory", out_of_memory}}});
    m_processes.erase(found);
}

void agent::obey(const message& command)
{
    const auto& type = command.type();
    m_answer_due = never;
    if (type == "reserve")
    {
        reserve_ports(command.header.at("count"));
    }
    else if (type == "spawn")
    {
        start_process(command.header);
    }
    else if (type == "begin")
    {
        begin_cell(command);
    }
    else if (type == "tell")
    {
        for (auto* process : addressed(command.header))
        {
            process->tell(encode(command.header.at("order")));
        }
    }
    else if (type == "signal")
    {
        for (const auto* process : addressed(command.header))
        {
            signal_process(*process, command.header);
        }
    }
    else if (type == "chunk")
    {
        m_payload = m_incoming.add(command);
    }
    else if (type == "forget")
    {
        m_payload.reset();
    }
    else if (type == "fetch")
    {
        send_results(command.header);
    }
    else if (type == "sample")
    {
        send_sample();
    }
    else if (type == "stop")
    {
        m_stopping = true;
    }
}

std::vector<rank_process*> agent::addressed(const json& command)
{
    std::vector<rank_process*> processes;
    for (const int id : command.at("ids"))
    {
        if (const auto found = m_processes.find(id); found != m_processes.end())
        {
            processes.push_back(&found->second);
        }
    }
    return processes;
}

void agent::reserve_ports(std::size_t count)
{
    std::vector<int> numbers;
    while (numbers.size() < count)
    {
        numbers.push_back(m_ports.emplace_back(!m_settings.is_remote()).number());
    }
    send({json{{"type", "ports"}, {"numbers", numbers}}});
}

void agent::start_process(const json& command)
{
    const int id = command.at("id");
    auto variables = with_overrides(own_environment(), command.at("variables"));
    variables["XEUS_DISTRIBUTED_FOLDER"] = m_settings.folder;
    try
    {
        const auto& process =
            m_processes.try_emplace(id, command.at("command").get<strings>(), variables).first->second;
        send({json{{"type", "spawned"}, {"id", id}, {"pid", process.pid()}}});
    }
    catch (const std::system_error& error)
    {
        send({json{{"type", "exited"}, {"id", id}, {"error", error.what()}}});
    }
}

void agent::begin_cell(const message& command)
{
    auto order = command.header.at("order");
    const auto module = m_settings.folder / order.at("module").get<std::string>();
    try
    {
        // A sweep begins the same cell many times, while earlier trials read it.
        if (!fs::exists(module))
        {
            write_file(module, command.body.to_string_view());
        }
    }
    catch (const std::system_error&)
    {
        // The order has the text too, so a full disk or a temp cleaner does not cost a group its variables.
        std::error_code ignored;
        fs::remove(module, ignored);
    }
    order["source"] = command.body.to_string_view();
    if (m_payload)
    {
        order["payload"] = m_payload->path();
    }
    const auto line = encode(order);
    for (auto* process : addressed(command.header))
    {
        process->tell(line);
    }
}

void agent::signal_process(const rank_process& process, const json& command)
{
    const int number = command.at("number");
    if (number == stack_signal || number == SIGINT)
    {
        signal_main_thread(process.pid(), number);
        return;
    }
    ::kill(-process.pid(), number);
    // It may have left its group.
    if (::getpgid(process.pid()) != process.pid())
    {
        ::kill(process.pid(), number);
    }
}

void agent::send_results(const json& command)
{
    try
    {
        for (auto& chunk :
             blob_chunks(std::make_shared<mapping>(command.at("path").get<std::string>()), command.at("id")))
        {
            send(std::move(chunk));
        }
    }
    catch (const std::system_error& error)
    {
        send({json{{"type", "unfetched"}, {"id", command.at("id")}, {"error", error.what()}}});
    }
}

void agent::send_sample()
{
    json sample{{"type", "sample"}, {"memory", json::array()}};
    for (const auto& [id, process] : m_processes)
    {
        sample["memory"].push_back({id, resident_memory(process.pid())});
    }
    if (m_settings.is_remote())
    {
        sample["devices"] = m_devices.latest(own_environment());
    }
    send({sample});
}

void agent::forward_stream(int id, rank_process& process, std::size_t stream)
{
    const auto bytes = process.read_stream(stream);
    if (bytes.empty())
    {
        return;
    }
    send({json{{"type", "output"}, {"id", id}, {"stream", stream}}, bytes});
    // A short rest lets lines pile up. Waking for each one would cost the rank more than printing it.
    if (bytes.size() < 32 * limits::kib)
    {
        m_read_streams_at = clock::now() + 2ms;
    }
}

void agent::forward_streams(int id, rank_process& process)
{
    for (std::size_t stream = 0; stream < rank_process::stream_count; ++stream)
    {
        forward_stream(id, process, stream);
    }
}

void agent::forward_reports(int id, rank_process& process)
{
    const auto reports = process.read_reports();
    // What a rank printed before a report must arrive before it.
    if (!reports.empty())
    {
        forward_streams(id, process);
    }
    for (const auto& report : reports)
    {
        // An empty line asks when the rank may print again without overtaking its report.
        if (report.empty())
        {
            process.tell(encode({{"type", "caught_up"}}));
        }
        else
        {
            send({json{{"type", "report"}, {"id", id}}, report});
        }
    }
}

void agent::flush()
{
    while (!m_outbox.empty() && try_send(m_core, m_outbox.front()))
    {
        m_outbox.pop_front();
    }
}
} // namespace xdist
