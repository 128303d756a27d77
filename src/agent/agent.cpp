#include "agent/agent.hpp"

#include <algorithm>
#include <thread>

#include <sys/socket.h>

#include "devices/inventory.hpp"
#include "errors.hpp"
#include "limits.hpp"
#include "messages/curve.hpp"
#include "messages/rank_messages.hpp"
#include "platform/memory.hpp"
#include "templates/template_order.hpp"

namespace xdist
{
namespace
{
constexpr auto heartbeat_interval = 3s;
constexpr auto time_to_connect = 10s;
constexpr int queued_messages = 32;

/// `catch_up` is the only report that the agent handles. The supervisor judges all others, malformed ones too.
std::optional<int> request_to_catch_up(const shared_bytes& report)
{
    if (report.size() > 64 || !contains(report.view(), from_rank::catch_up::type))
    {
        return std::nullopt;
    }
    try
    {
        const auto message = from_rank::decode(report);
        const auto* asked = std::get_if<from_rank::catch_up>(&message);
        return asked == nullptr ? std::nullopt : std::optional(asked->request);
    }
    catch (const protocol_error&)
    {
        return std::nullopt;
    }
}
} // namespace

agent::agent(agent_settings settings)
    : m_settings(std::move(settings)), m_parent(m_settings.parent), m_memory_kills(out_of_memory_kills()),
      m_answer_due(clock::now() + time_to_connect)
{
    adopt_orphans();
    m_supervisor.set(zmq::sockopt::routing_id, std::to_string(m_settings.node));
    m_supervisor.set(zmq::sockopt::sndhwm, queued_messages);
    m_supervisor.set(zmq::sockopt::rcvhwm, queued_messages);
    m_supervisor.set(zmq::sockopt::linger, 0);
    m_disconnections.set(zmq::sockopt::linger, 0);
    if (!m_settings.credentials.empty())
    {
        use_credentials(m_supervisor, m_settings.credentials);
    }
    if (m_settings.is_remote)
    {
        m_heartbeat_at = clock::now();
    }
    zmq_socket_monitor(m_supervisor.handle(), "inproc://disconnections", ZMQ_EVENT_DISCONNECTED);
    m_disconnections.connect("inproc://disconnections");
    m_supervisor.connect(m_settings.endpoint);
    send(describe_node());
}

agent::~agent()
{
    for (auto& [id, process] : m_processes)
    {
        if (process.pid() != 0)
        {
            m_keepers.push_back(process.take_keeper());
        }
    }
    for (const auto& link : m_keepers)
    {
        ::shutdown(link.get(), SHUT_WR);
    }
    const auto deadline = clock::now() + 10s;
    for (auto& link : m_keepers)
    {
        for (std::string ignored; link && clock::now() < deadline; read_waiting(link, ignored))
        {
            wait_readable(link.get(), deadline);
        }
    }
}

from_agent::hello agent::describe_node() const
{
    from_agent::hello hello;
    hello.name = m_settings.name;
    if (!m_settings.is_remote)
    {
        return hello;
    }
    const auto variables = own_environment();
    hello.cpus = usable_cpus();
    hello.devices = discover_devices(variables);
    hello.address = m_settings.address;
    hello.interface = interface_of(m_settings.address);
    if (const auto python = lookup(variables, "XEUS_DISTRIBUTED_NODE_PYTHON"))
    {
        hello.installed = {.python = *python, .package = own_executable().parent_path()};
    }
    for (const auto& [name, value] : variables)
    {
        hello.variables.push_back(name);
    }
    return hello;
}

void agent::serve()
{
    while (!m_stopping && (!m_rescue || m_rescue->advance()))
    {
        const bool is_overdue = clock::now() >= m_answer_due;
        if (m_parent.lost() || (is_overdue && m_patience > 0s))
        {
            lose_supervisor();
        }
        else if (is_overdue)
        {
            throw std::runtime_error("cannot reach the notebook at " + m_settings.endpoint +
                                     "; set XEUS_DISTRIBUTED_ADDRESS there to an address that this node can reach");
        }
        if (clock::now() >= m_heartbeat_at)
        {
            send(from_agent::heartbeat{});
            m_heartbeat_at = clock::now() + (m_rescue ? 1s : heartbeat_interval);
        }
        flush();
        wait_and_read();
        while (const auto command = try_receive(m_supervisor))
        {
            std::visit([&](const auto& typed) { obey(typed); }, to_agent::decode(*command));
            m_answer_due = m_settings.is_remote && m_patience > 0s ? clock::now() + m_patience : never;
        }
        serve_relay();
    }
    if (m_rescue && !m_is_alone)
    {
        // The supervisor should still hear what the ranks saved.
        for (const auto until = clock::now() + 1s; !m_outbox.empty() && clock::now() < until;
             std::this_thread::sleep_for(1ms))
        {
            flush();
        }
        m_supervisor.set(zmq::sockopt::linger, 1000);
    }
    if (m_ending_signal != 0 && !m_is_alone)
    {
        throw std::runtime_error("ended by " + signal_name(m_ending_signal));
    }
}

void agent::send(const from_agent::message& outgoing)
{
    if (!m_is_alone)
    {
        m_outbox.push_back(from_agent::encode(outgoing));
    }
}

void agent::lose_supervisor()
{
    m_is_alone = true;
    m_outbox.clear();
    m_answer_due = never;
    begin_rescue(false);
}

void agent::begin_rescue(bool is_terminated)
{
    if (!m_rescue)
    {
        // The supervisor waits only for agents that it hears from.
        m_heartbeat_at = clock::now();
        call_off({m_ranks.begin(), m_ranks.end()}, SIGTERM);
        m_rescue.emplace(m_processes, m_ranks, is_terminated, m_grace);
    }
}

void agent::serve_relay()
{
    if (const auto chunk = m_relay.receive())
    {
        obey(*chunk);
    }
    if (const auto change = m_relay.take_change())
    {
        send(*change);
    }
}

time_point agent::next_deadline() const
{
    return std::min({m_heartbeat_at, m_answer_due, m_relay.deadline(), m_rescue ? clock::now() + 20ms : never});
}

void agent::wait_and_read()
{
    // While the supervisor is behind nothing is read, so ranks block in their writes and no queue grows.
    // Ranks that are saving themselves must not wait for it.
    const bool reading = m_outbox.empty() || m_rescue;
    const bool resting = clock::now() < m_read_streams_at;
    std::vector<zmq::pollitem_t> items{
        {m_supervisor.handle(), 0, static_cast<short>(m_outbox.empty() ? ZMQ_POLLIN : ZMQ_POLLIN | ZMQ_POLLOUT), 0},
        {m_disconnections.handle(), 0, static_cast<short>(m_is_alone ? 0 : ZMQ_POLLIN), 0},
        {nullptr, m_signals.get(), ZMQ_POLLIN, 0}};
    const auto first_process_item = items.size();
    for (const auto& [id, process] : m_processes)
    {
        const auto wanted = static_cast<short>((reading ? ZMQ_POLLIN : 0) | (process.has_unsent() ? ZMQ_POLLOUT : 0));
        items.push_back({nullptr, wanted == 0 ? -1 : process.control(), wanted, 0});
        for (std::size_t stream = 0; stream < rank_process::stream_count; ++stream)
        {
            items.push_back({nullptr, reading && !resting ? process.stream(stream) : -1, ZMQ_POLLIN, 0});
        }
        items.push_back({nullptr, process.keeper(), ZMQ_POLLIN, 0});
    }
    m_relay.add_items_to_poll(items);
    zmq::poll(items, time_until(std::min(resting ? m_read_streams_at : never, next_deadline())));

    auto item = items.begin() + static_cast<std::ptrdiff_t>(first_process_item);
    std::vector<int> with_news_from_keeper;
    for (auto& [id, process] : m_processes)
    {
        if ((item++)->revents != 0)
        {
            process.keep_sending();
            forward_reports(id, process);
        }
        for (std::size_t stream = 0; stream < rank_process::stream_count; ++stream)
        {
            if ((item++)->revents != 0)
            {
                forward_stream(id, process, stream);
            }
        }
        if ((item++)->revents != 0)
        {
            with_news_from_keeper.push_back(id);
        }
    }
    for (const int id : with_news_from_keeper)
    {
        hear_from_keeper(id);
    }
    if (items[1].revents != 0)
    {
        lose_supervisor();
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
        if (number == SIGHUP)
        {
            lose_supervisor();
        }
        else if ((number == SIGTERM || number == SIGINT) && !m_rescue)
        {
            m_ending_signal = number;
            send(from_agent::winding_down{});
            begin_rescue(number == SIGTERM);
        }
        // Slurm's --signal warns of the time limit, and may reach only the agent.
        else if (number == SIGUSR1 || number == SIGUSR2)
        {
            obey(to_agent::tell{.processes = {m_ranks.begin(), m_ranks.end()},
                                .order = to_rank::encode(to_rank::signalled{number})});
        }
    }
    while (const auto status = reap_any())
    {
        const auto pid_of = [](const auto& entry) { return entry.second.pid(); };
        if (const auto found = std::ranges::find(m_processes, status->pid, pid_of); found != m_processes.end())
        {
            on_exit(found->first, *status);
        }
    }
}

void agent::hear_from_keeper(int id)
{
    auto& process = m_processes.at(id);
    const bool had_started = process.pid() != 0;
    try
    {
        const auto status = process.hear_from_keeper();
        if (!had_started && process.pid() != 0)
        {
            send(from_agent::spawned{.process = id, .pid = process.pid()});
            process.keep_sending();
        }
        if (status)
        {
            on_exit(id, *status);
        }
    }
    catch (const std::system_error& error)
    {
        on_exit(id, {}, error.what());
    }
}

void agent::call_off(std::vector<int> ids, int signal)
{
    std::erase_if(ids, [&](int id) { return !m_processes.contains(id) || m_processes.at(id).pid() != 0; });
    for (const int id : ids)
    {
        on_exit(id, {.pid = 0, .code = 0, .signal = signal});
    }
}

void agent::on_exit(int id, const exit_status& status, const std::string& error)
{
    auto& process = m_processes.at(id);
    if (status.pid != 0)
    {
        ::kill(-status.pid, SIGTERM);
        // A keeper says nothing after its rank's end, so a link that can be read has been closed.
        std::erase_if(m_keepers,
                      [](const descriptor& link) { return !link || wait_readable(link.get(), clock::now()); });
        m_keepers.push_back(process.take_keeper());
    }
    // The rank's children may hold the pipes open for ever, so read what is there and do not wait for end-of-file.
    forward_reports(id, process);
    forward_streams(id, process);
    const bool out_of_memory = status.signal == SIGKILL && out_of_memory_kills() > m_memory_kills;
    m_memory_kills += out_of_memory ? 1 : 0;
    send(from_agent::exited{
        .process = id, .code = status.code, .signal = status.signal, .out_of_memory = out_of_memory, .error = error});
    m_ranks.erase(id);
    m_processes.erase(id);
}

std::vector<rank_process*> agent::living(const std::vector<int>& ids)
{
    std::vector<rank_process*> processes;
    for (const int id : ids)
    {
        if (const auto found = m_processes.find(id); found != m_processes.end())
        {
            processes.push_back(&found->second);
        }
    }
    return processes;
}

void agent::obey(const to_agent::reserve_ports& command)
{
    // The earlier ports stay reserved until the new ports are chosen, so that no number repeats.
    const auto earlier = std::exchange(m_ports, {});
    from_agent::ports reserved{.request = command.request, .numbers = {}};
    while (std::cmp_less(reserved.numbers.size(), command.count))
    {
        reserved.numbers.push_back(m_ports.emplace_back(!m_settings.is_remote).number());
    }
    send(reserved);
}

std::string agent::own_template_for(const to_agent::spawn& wanted)
{
    if (const auto found = m_templates.find(wanted.slot); found != m_templates.end())
    {
        return found->second.path();
    }
    auto variables = wanted.variables;
    std::erase_if(variables, [](const auto& entry) { return is_set_after_fork(entry.first); });
    // The modules that a node is sent are in the job's folder, which this template never leaves.
    variables["XEUS_DISTRIBUTED_FOLDER"] = m_settings.folder;
    const auto path = m_settings.folder / fmt::format("template{}", wanted.slot);
    return m_templates.try_emplace(wanted.slot, own_executable(), wanted.command, variables, path, 24h)
        .first->second.path();
}

void agent::obey(const to_agent::spawn& command)
{
    auto wanted = command;
    wanted.variables = with_overrides(own_environment(), command.variables);
    wanted.variables["XEUS_DISTRIBUTED_FOLDER"] = m_settings.folder;
    try
    {
        if (wanted.may_start_template && !fs::exists(wanted.template_path))
        {
            wanted.template_path = own_template_for(wanted);
        }
        if (const pid_t pid = m_processes.try_emplace(command.process, std::move(wanted)).first->second.pid(); pid != 0)
        {
            send(from_agent::spawned{.process = command.process, .pid = pid});
        }
    }
    catch (const std::system_error& error)
    {
        send(from_agent::exited{.process = command.process, .error = error.what()});
    }
}

void agent::obey(const to_agent::begin_cell& command)
{
    auto order = std::get<to_rank::run_cell>(to_rank::decode(command.order));
    const auto module = m_settings.folder / order.module;
    std::ranges::copy_if(command.processes, std::inserter(m_ranks, m_ranks.end()),
                         [&](int id) { return m_processes.contains(id); });
    m_grace = std::chrono::seconds(command.grace_seconds);
    try
    {
        // A sweep begins the same cell many times, while earlier trials read the cell's file.
        if (!fs::exists(module))
        {
            // Making a file takes as long as the rest of an empty cell here, so a rerun gets a link to the last one.
            std::error_code failure;
            const auto is_rerun = order.source.view() == m_last_source;
            if (is_rerun)
            {
                fs::create_hard_link(m_last_module, module, failure);
            }
            if (!is_rerun || failure)
            {
                write_file(module, order.source.view());
            }
            m_last_source = order.source.view();
            m_last_module = module;
        }
    }
    catch (const std::system_error&)
    {
        // The order has the cell's source too, so a full disk or a temp cleaner does not cost a group its variables.
        std::error_code ignored;
        fs::remove(module, ignored);
    }
    const auto data = command.data == 0 ? nullptr : m_cell_data.at(command.data);
    if (data)
    {
        order.data_path = data->path();
    }
    obey(to_agent::tell{.processes = command.processes, .order = data ? to_rank::encode(order) : command.order});
}

void agent::obey(const to_agent::tell& command)
{
    for (auto* process : living(command.processes))
    {
        process->tell(command.order);
    }
}

void agent::obey(const to_agent::send_signal& command)
{
    if (command.number == SIGKILL || command.number == SIGTERM || command.number == end_if_starting_signal)
    {
        call_off(command.processes, command.number);
    }
    for (const auto* process : living(command.processes))
    {
        process->send_signal(command.number);
    }
}

void agent::obey(const data_chunk& chunk)
{
    // When a neighbour's link is lost, the supervisor sends everything again from the start.
    if (m_complete_or_dropped.contains(chunk.request) || chunk.offset != m_incoming[chunk.request].received())
    {
        return;
    }
    m_relay.pass_on(chunk);
    try
    {
        if (const auto file = m_incoming[chunk.request].add(chunk))
        {
            m_incoming.erase(chunk.request);
            m_complete_or_dropped.insert(chunk.request);
            m_cell_data[chunk.request] = file;
            send(from_agent::data_arrived{.request = chunk.request, .path = file->path()});
        }
    }
    catch (const std::runtime_error& error)
    {
        obey(to_agent::drop_data{.request = chunk.request});
        send(from_agent::data_refused{.request = chunk.request, .error = error.what()});
    }
}

void agent::obey(const to_agent::drop_data& command)
{
    m_complete_or_dropped.insert(command.request);
    m_incoming.erase(command.request);
    m_cell_data.erase(command.request);
}

void agent::obey(const to_agent::fetch& command)
{
    try
    {
        for (const auto& chunk : chunks_of(std::make_shared<mapping>(command.path), command.request))
        {
            send(chunk);
        }
    }
    catch (const std::system_error& error)
    {
        send(from_agent::fetch_failed{.request = command.request, .error = error.what()});
    }
}

void agent::obey(const to_agent::measure_memory& /*command*/)
{
    from_agent::memory_use measured;
    for (const auto& [id, process] : m_processes)
    {
        measured.by_process[id] = resident_memory(process.pid());
    }
    if (m_settings.is_remote)
    {
        measured.devices = m_devices.latest(own_environment());
    }
    send(measured);
}

void agent::forward_stream(int id, rank_process& process, std::size_t stream)
{
    const shared_bytes bytes(process.read_stream(stream));
    if (bytes.empty())
    {
        return;
    }
    send(from_agent::output{.process = id, .stream = static_cast<process_stream>(stream), .bytes = bytes});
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
    // What a rank printed before a report must arrive before that report.
    if (!reports.empty())
    {
        forward_streams(id, process);
    }
    for (const auto& report : reports)
    {
        if (m_rescue)
        {
            m_rescue->on_report(id, report);
        }
        if (const auto request = request_to_catch_up(report))
        {
            process.tell(to_rank::encode(to_rank::caught_up{.request = *request}));
        }
        else
        {
            send(from_agent::report{.process = id, .bytes = report});
        }
    }
}

void agent::flush()
{
    while (!m_outbox.empty() && try_send(m_supervisor, m_outbox.front()))
    {
        m_outbox.pop_front();
    }
}
} // namespace xdist
