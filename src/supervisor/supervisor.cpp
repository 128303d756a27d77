#include "supervisor/supervisor.hpp"

#include <algorithm>
#include <csignal>

#include "errors.hpp"

namespace xdist
{
namespace
{
failure ending_of(const from_agent::exited& exited)
{
    failure ending;
    ending.summary = exited.error;
    ending.signal = exited.signal;
    ending.out_of_memory = exited.out_of_memory;
    if (ending.signal == 0 && ending.summary.empty())
    {
        ending.exit_code = exited.code;
    }
    return ending;
}

/// A rank can outlast a cell that has given up on it, and must not wait for ever for that cell's answer.
std::optional<to_rank::message> late_answer(const from_rank::message& report)
{
    using found = std::optional<to_rank::message>;
    const overloaded answer{
        [](const from_rank::before_collective& one) -> found
        { return to_rank::answer{.request = one.request, .text = "this cell has been stopped"}; },
        [](const from_rank::question& one) -> found { return to_rank::answer{.request = one.request, .text = {}}; },
        [](const from_rank::packed& one) -> found { return to_rank::answer{.request = one.request, .text = {}}; },
        [](const from_rank::propose& one) -> found
        { return to_rank::answer{.request = one.request, .text = one.text}; },
        [](const from_rank::meet& one) -> found
        { return to_rank::met{.request = one.request, .refusal = "this cell has been stopped", .texts = {}}; },
        [](const from_rank::claim& one) -> found
        { return to_rank::claimed{.request = one.request, .first = std::numeric_limits<std::int64_t>::max()}; },
        [](const auto& /*waits_for_nothing*/) -> found { return std::nullopt; }};
    return std::visit(answer, report);
}

std::string last_words(const process_table::process& dead)
{
    std::string text;
    for (const auto& [stream, bytes] : dead.held.pieces())
    {
        text += stream == process_stream::out ? "" : bytes;
    }
    keep_end(text, "", 2000);
    return trim(text).empty() ? "" : fmt::format("Its last words:\n{}\n", trim(text));
}
} // namespace

supervisor::supervisor(const settings& wanted, launcher& agents, time_point now)
    : m_launcher(agents), m_options(wanted.options), m_outbox(agents.node_count()),
      m_nodes(agents, m_outbox, wanted.options, wanted.plan),
      m_processes(m_nodes, m_outbox, wanted.program, wanted.run_id, !wanted.options.background.empty()),
      m_ending({}, now)
{
}

cell_run* supervisor::running_cell() const
{
    return m_cell && m_cell->current_state() != cell_run::state::finished ? m_cell.get() : nullptr;
}

task* supervisor::task_of(int process) const
{
    return running_cell() == nullptr ? nullptr : m_cell->task_of(process);
}

bool supervisor::submit(cell_request& request, std::shared_ptr<event_log> log, time_point now)
{
    if (m_state > state::serving)
    {
        return false;
    }
    add_sources(request);
    m_cell = std::make_unique<cell_run>(++m_cells, std::move(request), std::move(log), m_tables, now);
    return true;
}

void supervisor::add_sources(cell_request& request)
{
    for (auto& [file, source] : *request.sources)
    {
        m_sources->insert_or_assign(file, std::move(source));
    }
    request.sources = m_sources;
}

void supervisor::submit_inside(cell_request request, std::shared_ptr<event_log> log, time_point now)
{
    const auto refuse_if = [&](bool condition, const char* problem)
    {
        if (condition)
        {
            throw usage_error(fmt::format("the job '{}' {}", request.options.into, problem));
        }
    };
    refuse_if(running_cell() == nullptr, "has ended");
    refuse_if(m_cell->context().shows_trials(), "is a sweep, whose trials have no step in common");
    refuse_if(m_inner != nullptr, "has another into= cell waiting or running");
    add_sources(request);
    m_inner = std::make_unique<inner_cell>(++m_cells, std::move(request), std::move(log), m_tables, now);
}

std::vector<parcel> supervisor::new_results(std::size_t& seen) const
{
    std::vector<parcel> found;
    if (m_cell && m_cell->context().request.options.restarts == 0)
    {
        for (const auto& all = m_cell->context().results.all(); seen < all.size(); ++seen)
        {
            if (!all[seen].is_save)
            {
                found.push_back(all[seen]);
            }
        }
    }
    return found;
}

bool supervisor::is_backed_up() const
{
    return (running_cell() != nullptr && m_cell->context().log->is_full()) ||
           (m_inner && m_inner->run().context().log->is_full()) || m_front_end->is_full();
}

void supervisor::interrupt(time_point now)
{
    if (m_state == state::winding_down)
    {
        if (++m_interrupts_since == 3)
        {
            close(now);
        }
    }
    else if (auto* cell = running_cell())
    {
        cell->interrupt(now);
    }
}

void supervisor::answer(int task_index, const to_rank::answer& given)
{
    if (auto* cell = running_cell())
    {
        cell->answer(task_index, given);
    }
}

void supervisor::set_waiting(const std::string& reason)
{
    if (has_cell_waiting_for_nodes())
    {
        m_cell->context().log->append(event::waiting{reason});
    }
}

cell_outcome supervisor::take_outcome(time_point now)
{
    if (auto* cell = running_cell())
    {
        cell->abandon();
        m_ended_during_cell = true;
        wind_down(now);
    }
    auto outcome = std::exchange(m_cell, nullptr)->outcome();
    outcome.has_job_ended = m_ended_during_cell;
    outcome.was_cut_off = m_wound_down_at != never || !m_lost.empty();
    return outcome;
}

void supervisor::dismiss(time_point now)
{
    if (auto* cell = running_cell())
    {
        cell->abandon();
        wind_down(now);
    }
    else if (m_state == state::serving && policy_for(m_options).keeps_processes())
    {
        m_state = state::shutting_down;
        m_processes.tell_all(to_rank::shut_down{});
        m_ending = stop_plan({{stop_action::give_up, 2s}}, now);
    }
    else if (m_state != state::winding_down)
    {
        close(now);
    }
}

std::optional<failure_report> supervisor::why_ended() const
{
    if (m_death_between_cells || m_state < state::winding_down)
    {
        return m_death_between_cells;
    }
    return failure_report{.headline = m_lost.empty() ? "its ranks were stopped" : m_lost, .details = "", .cause = {}};
}

void supervisor::on_message(const agent_listener::incoming& incoming, time_point now)
{
    try
    {
        m_nodes.heard_from(incoming.node, now);
        if (const auto message = from_agent::decode(incoming.message); !m_survey.take(incoming.node, message))
        {
            take(incoming, message, now);
        }
    }
    catch (const protocol_error& error)
    {
        const auto name = m_nodes.is_remote() ? m_nodes.name_of(incoming.node) : "";
        fail(name.empty() ? error.what() : fmt::format("on node {}: {}", name, error.what()), now);
    }
    catch (const std::exception& error)
    {
        fail(error.what(), now);
    }
}

void supervisor::take(const agent_listener::incoming& from, const from_agent::message& message, time_point now)
{
    auto* cell = running_cell();
    const overloaded act_on{
        [&](const from_agent::hello& hello)
        {
            if (m_state >= state::closing)
            {
                m_outbox.send(from.node, to_agent::stop{});
                return;
            }
            m_outbox.send(from.node,
                          to_agent::welcome{.patience_seconds = static_cast<int>(m_nodes.agents_patience() / 1s)});
            m_heartbeat_at = m_nodes.is_remote() ? std::min(m_heartbeat_at, now + 3s) : never;
            m_nodes.on_hello(from.node, from.address, hello);
            if (m_nodes.are_all_present())
            {
                m_launcher.on_agents_present();
            }
        },
        [](const from_agent::heartbeat& /*beat*/) {},
        [&](const from_agent::winding_down& /*news*/) { wind_down(now); },
        [&](const from_agent::ports& reserved) { m_nodes.on_ports(from.node, reserved); },
        [&](const from_agent::relay_opened& opened) { m_relay.take(from.node, opened); },
        [&](const from_agent::relay_state& link) { m_relay.take(from.node, link); },
        [&](const from_agent::data_arrived& arrived) { m_relay.take(from.node, arrived); },
        [&](const from_agent::data_refused& refused) { m_relay.take(from.node, refused); },
        [&](const from_agent::spawned& spawned)
        {
            m_processes.at(spawned.process).pid = spawned.pid;
            if (auto* one = task_of(spawned.process))
            {
                one->pid = spawned.pid;
            }
        },
        [&](const from_agent::output& output) { on_output(output); },
        [&](const from_agent::report& report) { on_report(report.process, from_rank::decode(report.bytes), now); },
        [&](const from_agent::exited& exited) { on_exit(exited, now); },
        [&](const from_agent::memory_use& measured) { on_memory_use(measured); },
        [&](const auto& part_of_results)
        {
            if (cell != nullptr)
            {
                cell->on_fetched(part_of_results, now);
            }
            if (m_inner && !m_inner->has_finished())
            {
                m_inner->run().on_fetched(part_of_results, now);
            }
        }};
    std::visit(act_on, message);
}

void supervisor::on_output(const from_agent::output& output)
{
    auto* inner_writer = m_inner ? m_inner->task_of(output.process) : nullptr;
    if (inner_writer != nullptr)
    {
        m_inner->run().current_attempt()->trial_of(*inner_writer).on_output(*inner_writer, output.stream, output.bytes);
    }
    // Stopping either cell takes a stack, and the job's own cell must get that stack too.
    if (inner_writer != nullptr && output.stream != process_stream::stack_dumps)
    {
        return;
    }
    if (auto* writer = task_of(output.process))
    {
        m_cell->current_attempt()->trial_of(*writer).on_output(*writer, output.stream, output.bytes);
        return;
    }
    m_processes.at(output.process).held.add(output.stream, output.bytes.view());
}

void supervisor::on_report(int id, const from_rank::message& report, time_point now)
{
    const overloaded act_on{
        [](const from_rank::bad_message& bad)
        { throw protocol_error("a rank could not read a message: " + bad.problem); },
        [&](const from_rank::for_front_end& sent)
        {
            m_writers.insert(id);
            m_front_end->receive({.process = id, .topic = sent.topic, .content = sent.content});
        },
        [&](const auto& /*about_a_cell*/)
        {
            auto* reporter = task_of(id);
            const bool is_for_cell = reporter != nullptr && m_cell->on_report(*reporter, report, now);
            const bool is_for_inner = m_inner && m_inner->on_report(id, report, now);
            if (const auto answer = is_for_cell || is_for_inner ? std::nullopt : late_answer(report))
            {
                m_processes.tell({id}, *answer);
            }
        }};
    std::visit(act_on, report);
}

void supervisor::on_exit(const from_agent::exited& exited, time_point now)
{
    m_processes.at(exited.process).ending = ending_of(exited);
    if (m_writers.erase(exited.process) > 0)
    {
        m_front_end->receive({.process = exited.process, .topic = "", .content = {}});
    }
    if (m_inner)
    {
        m_inner->on_exit(now);
    }
    if (auto* ended = task_of(exited.process))
    {
        m_cell->current_attempt()->on_exit(*ended, now);
    }
}

void supervisor::on_memory_use(const from_agent::memory_use& measured)
{
    const auto devices = m_nodes.devices_of(measured, m_processes.program().variables);
    for (const auto& [id, memory] : measured.by_process)
    {
        if (id < 0)
        {
            continue;
        }
        m_processes.at(id).memory = memory;
        const auto* one = task_of(id);
        // The panel shows only the first rank of a trial that has several.
        if (one != nullptr && (one->index == 0 || !m_cell->context().shows_trials()))
        {
            m_cell->context().log->append(
                event::memory_measured{.task = m_cell->current_attempt()->trial_of(*one).shown_index(*one),
                                       .memory = memory,
                                       .gpu_memory = m_nodes.gpu_memory_of(one->slot, devices)});
        }
    }
}

void supervisor::check_for_lost_nodes(time_point now)
{
    if (m_state < state::winding_down && now >= m_nodes.lost_at())
    {
        fail(m_nodes.describe_loss(), now);
    }
}

void supervisor::tick(time_point now)
{
    try
    {
        advance(now);
    }
    catch (const std::exception& error)
    {
        fail(error.what(), now);
    }
    advance_ending(now);
}

void supervisor::advance(time_point now)
{
    if (now >= m_heartbeat_at)
    {
        m_heartbeat_at = now + 3s;
        m_outbox.broadcast(to_agent::heartbeat{});
    }
    for (const auto& [process, topic, content] : m_front_end->take_outgoing())
    {
        if (m_writers.contains(process))
        {
            m_processes.tell({process}, to_rank::from_front_end{.topic = topic, .content = content});
        }
    }
    if (auto* cell = running_cell(); cell != nullptr && m_wound_down_at == never)
    {
        advance_cell(*cell, now);
    }
    else if (m_state == state::serving)
    {
        watch_between_cells(now);
    }
    if (m_inner)
    {
        m_inner->tick(m_state < state::winding_down ? running_cell() : nullptr, now);
    }
}

void supervisor::advance_cell(cell_run& cell, time_point now)
{
    const auto is_waiting = [&] { return cell.current_state() == cell_run::state::waiting_for_nodes; };
    if (is_waiting() && !cell.is_stopping() && m_state == state::serving && m_nodes.is_ready() && cell.prepare_nodes())
    {
        cell.launch(now);
    }
    cell.tick(now);
    const bool is_called_off = is_waiting() && cell.is_stopping();
    // A group that already runs is kept, since ending the job would end the group.
    if (is_called_off && cell.context().number > 1)
    {
        cell.end("", "", now);
    }
    else if (is_called_off || cell.current_state() == cell_run::state::needs_job_to_end)
    {
        close(now);
    }
}

void supervisor::watch_between_cells(time_point now)
{
    for (const auto& [id, process] : m_processes.all())
    {
        if (process.ending && !m_death_between_cells)
        {
            m_death_between_cells = {.headline = describe_failure(name_ranks("rank", {process.slot}), *process.ending),
                                     .details = last_words(process),
                                     .rank = process.slot,
                                     .cause = *process.ending};
        }
    }
    if (m_death_between_cells)
    {
        close(now);
    }
}

void supervisor::advance_ending(time_point now)
{
    const auto has_exited = [](const auto& entry) { return entry.second.ending.has_value(); };
    if (m_state == state::shutting_down && (m_ending.due(now) || std::ranges::all_of(m_processes.all(), has_exited)))
    {
        close(now);
    }
    if (m_state == state::winding_down && now >= gives_up_on_agents_at())
    {
        close(now);
        m_launcher.send_signal(SIGTERM);
    }
    if (const auto action = m_state == state::closing ? m_ending.due(now) : std::nullopt)
    {
        m_ending.take(now);
        m_launcher.send_signal(action == stop_action::kill ? SIGKILL : SIGTERM);
    }
}

void supervisor::fail(const std::string& why, time_point now)
{
    if (m_lost.empty())
    {
        m_lost = why;
    }
    wind_down(now);
}

void supervisor::on_launcher_loss(const std::string& why, time_point now)
{
    m_launcher_told_loss = m_launcher_told_loss || m_lost.empty();
    fail(why, now);
}

void supervisor::wind_down(time_point now)
{
    if (m_state >= state::winding_down)
    {
        return;
    }
    if (m_processes.all().empty())
    {
        close(now);
        return;
    }
    m_state = state::winding_down;
    m_wound_down_at = now;
    m_ending = stop_plan({}, now);
    if (auto* cell = running_cell())
    {
        cell->leave_ranks_alone(now);
    }
    m_outbox.broadcast(to_agent::wind_down{});
}

/// An agent ends once its ranks have saved, and the launcher then does too. One that is lost or frozen never will.
time_point supervisor::gives_up_on_agents_at() const
{
    const clock::duration extra = m_launcher.kills_ranks() ? duration_of(m_options.grace) : 0s;
    return std::max(m_wound_down_at, m_nodes.last_heard_at()) + 4s + extra;
}

void supervisor::close(time_point now)
{
    if (m_state >= state::closing)
    {
        return;
    }
    m_state = state::closing;
    if (auto* cell = running_cell())
    {
        cell->forbid_restarts();
    }
    m_outbox.broadcast(to_agent::stop{});
    // An agent that has not spoken yet cannot be told. The signal also takes a job out of a scheduler's queue.
    if (!m_nodes.are_all_present())
    {
        m_launcher.send_signal(SIGTERM);
    }
    m_ending = stop_plan({{stop_action::terminate, 2s}, {stop_action::kill, 10s}}, now);
}

void supervisor::on_agents_gone(const launcher_exit& exit, time_point now)
{
    if (m_state < state::winding_down || m_launcher_told_loss ||
        (m_lost.empty() && (exit.was_cancelled || m_wound_down_at != never)))
    {
        m_lost = exit.cause;
    }
    m_state = state::ended;
    if (auto* cell = running_cell())
    {
        m_ended_during_cell = true;
        cell->end(m_lost, exit.remarks, now);
    }
    if (m_inner)
    {
        m_inner->tick(nullptr, now);
    }
}

void supervisor::on_connection_broken(const std::string& why, time_point now)
{
    m_launcher.send_signal(SIGTERM);
    m_lost = "the link to the agent failed: " + why;
    on_agents_gone({.cause = m_lost, .was_cancelled = false, .remarks = ""}, now);
}

time_point supervisor::next_deadline(time_point now) const
{
    auto next = std::min(m_ending.next_due(),
                         running_cell() != nullptr && m_wound_down_at == never ? m_cell->next_deadline(now) : never);
    next = std::min(next, m_inner ? m_inner->next_deadline(now) : never);
    next = std::min({next, m_heartbeat_at, m_state == state::winding_down ? gives_up_on_agents_at() : never});
    return m_state >= state::winding_down || is_backed_up() ? next : std::min(next, m_nodes.lost_at());
}
} // namespace xdist
