#include "supervisor/cell/cell_run.hpp"

#include <algorithm>
#include <csignal>
#include <functional>
#include <iterator>

#include "errors.hpp"
#include "supervisor/cell/trials.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
time_point deadline_of(const cell_options& options, time_point now)
{
    return options.timeout ? now + duration_of(*options.timeout) : never;
}

/// It is negative if the tasks have left nothing to recover.
double seconds_of_saved_work(const std::vector<task>& tasks, time_point now)
{
    double longest = -1;
    for (const auto& one : tasks)
    {
        longest = one.results || !one.saves.empty() ? std::max(longest, one.seconds(now)) : longest;
    }
    return longest;
}

std::string describe_undone(const std::set<std::string>& changes)
{
    return fmt::format("\nThis undoes what into= cells changed: {}{}whatever they changed in place.",
                       join(strings(changes.begin(), changes.end()), ", "), changes.empty() ? "" : ", and ");
}

bool could_come_from_a_stop(const failure& ending)
{
    const int signal = ending.signal;
    return (signal == 0 || signal == SIGTERM || signal == SIGKILL || signal == SIGINT) && !ending.out_of_memory;
}
} // namespace

cell_run::cell_run(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job,
                   time_point now)
    : m_number(number), m_request(std::move(request)), m_policy(policy_for(m_request.options)), m_log(std::move(log)),
      m_nodes(job.nodes), m_processes(job.processes), m_relay(job.relay), m_survey(job.survey), m_outbox(job.outgoing),
      m_transfer(job.nodes, job.relay, job.outgoing), m_restarts_left(m_request.options.restarts),
      // The wait for remote nodes, as in a scheduler's queue, does not count.
      m_timeout_at(m_nodes.is_remote() ? never : deadline_of(m_request.options, now)),
      m_measure_memory_at(now + 1500ms), m_ask_positions_at(now + collective_watch::ask_every)
{
}

bool cell_run::prepare_nodes()
{
    if (m_preparation == preparation::not_begun)
    {
        m_preparation = m_nodes.is_remote() ? preparation::surveying : preparation::sending;
        if (m_nodes.is_remote())
        {
            m_survey.begin(m_request, m_processes.program());
        }
    }
    if (m_preparation == preparation::surveying)
    {
        const auto found = m_survey.advance();
        if (!found)
        {
            return false;
        }
        std::ranges::for_each(found->notices, std::bind_front(&cell_run::notice, this));
        if (!found->problem.empty())
        {
            // A new job ends too, or a group would stay on nodes that cannot serve it.
            if (m_number == 1)
            {
                throw usage_error(found->problem);
            }
            conclude(judge_now(found->problem));
            return false;
        }
        m_preparation = preparation::sending;
    }
    if (m_request.data)
    {
        if (m_nodes.is_remote())
        {
            m_log->append(event::sending{.bytes = m_request.data->size(), .nodes = m_nodes.size()});
        }
        m_transfer.offer(std::exchange(m_request.data, nullptr));
    }
    notice(m_relay.take_notice());
    return m_transfer.has_arrived();
}

void cell_run::launch(time_point now)
{
    const auto count = m_policy.task_count(m_request, m_nodes.slot_count());
    const auto shown_count = static_cast<int>(count) / m_request.options.per_trial;
    check_indices(m_request.options, shown_count);
    m_state = state::running;
    if (m_nodes.is_remote())
    {
        m_timeout_at = deadline_of(m_request.options, now);
    }
    m_log->append(event::launched{.tasks = shown_count});
    // The plan is the job's, so a group's later cells do not repeat its notices.
    for (const auto& text : m_number == 1 ? m_nodes.plan().notices : strings())
    {
        notice(text);
    }
    start_tasks(count, now);
}

void cell_run::start_tasks(std::size_t count, time_point now)
{
    m_tasks.create(count,
                   m_policy.tasks_are_independent() ? static_cast<std::size_t>(m_request.options.per_trial) : count);
    for (int slot = 0; slot < m_nodes.slot_count(); ++slot)
    {
        m_free_slots.insert(slot);
    }
    fill_free_slots(now);
}

void cell_run::fill_free_slots(time_point now)
{
    std::vector<task*> assigned;
    const int width = m_request.options.per_trial;
    const auto free = m_tasks.waiting() > 0 ? m_free_slots : std::set<int>();
    for (const int first : free)
    {
        // A trial needs all the slots that share a rendezvous.
        const bool has_room =
            first % width == 0 && std::distance(free.find(first), free.lower_bound(first + width)) == width;
        for (int slot = first; has_room && slot < first + width && m_tasks.waiting() > 0; ++slot)
        {
            m_free_slots.erase(slot);
            assigned.push_back(&assign_next(slot, now));
        }
    }
    begin(assigned);
    for (auto* one : assigned)
    {
        if (m_processes.at(one->process).ending)
        {
            on_exit(*one, now);
        }
    }
}

task& cell_run::assign_next(int slot, time_point now)
{
    const int id = m_policy.process_for(slot, m_processes, m_request,
                                        std::cmp_less_equal(m_tasks.waiting(), m_request.options.per_trial));
    auto& process = m_processes.at(id);
    auto& one = m_tasks.start_next(slot, id);
    one.pid = process.pid;
    one.selected = is_among(m_request.options.ranks, one.index, static_cast<int>(tasks().size()));
    one.device = trim(m_nodes.host_of(slot) + ' ' + m_nodes.device_of(slot));
    one.started_at = now;
    publish(one);

    const auto held = std::exchange(process.held, {});
    if (held.dropped() > 0)
    {
        notice("a rank printed too much between cells; the first " + format_bytes(held.dropped()) + " were dropped");
    }
    for (const auto& [stream, bytes] : held.pieces())
    {
        on_output(one, stream, shared_bytes(bytes));
    }
    return one;
}

void cell_run::begin(const std::vector<task*>& assigned)
{
    if (m_request.module.empty())
    {
        return;
    }
    // Ranks that get the same order share one message.
    std::map<std::pair<bool, std::optional<int>>, std::vector<int>> by_order;
    for (const auto* one : assigned)
    {
        const auto trial = m_policy.tasks_are_independent() ? std::optional(one->trial) : std::nullopt;
        by_order[{one->selected, trial}].push_back(one->process);
    }
    for (const auto& [differences, processes] : by_order)
    {
        m_processes.begin_cell(processes, m_transfer.sent_as(),
                               {.cell = m_number,
                                .module = m_request.module,
                                .data_path = m_transfer.path_for_ranks(),
                                .snapshot_path = m_request.snapshot ? m_request.snapshot->path() : "",
                                .selected = differences.first,
                                .trial = differences.second,
                                .source = m_request.source,
                                .description = m_request.description});
    }
}

void cell_run::on_output(task& writer, process_stream stream, const shared_bytes& bytes)
{
    if (stream == process_stream::stack_dumps)
    {
        keep_end(writer.stack_dump, bytes.view(), 64 * limits::kib);
        return;
    }
    // Native libraries explain a crash on stderr, not in a traceback.
    if (stream == process_stream::err)
    {
        keep_end(writer.last_errors, bytes.view(), 8 * limits::kib);
    }
    m_log->append(event::output{.task = shown_index(writer),
                                .stream = static_cast<std::size_t>(stream),
                                .bytes = bytes,
                                .member = m_policy.tasks_are_independent() ? writer.member : 0});
}

void cell_run::on_report(task& reporter, const from_rank::message& report, time_point now)
{
    // Only a cell with into= can finish in these ranks while this one runs.
    if (const auto* inner = std::get_if<from_rank::finished>(&report); inner != nullptr && inner->cell > m_number)
    {
        m_had_inner_cell = true;
        const auto changes = split(inner->notes.view(), '\n');
        std::ranges::copy_if(changes, std::inserter(m_inner_changes, m_inner_changes.end()),
                             [](const auto& one) { return !one.empty(); });
    }
    const int index = shown_index(reporter);
    const overloaded act_on{
        [&](const from_rank::display& one) { m_log->append(event::display{index, one.updates, one.bundle}); },
        [&](const from_rank::clear_output& /*one*/) { m_log->append(event::clear_output{index}); },
        [&](const from_rank::notice& one) { notice(one.text); },
        [&](const from_rank::question& one)
        {
            reporter.question = one.request;
            m_log->append(event::question{index, one.request, one.prompt, one.password});
        },
        [&](const from_rank::metrics& one) { m_log->append(event::metrics{index, one.names, one.rows}); },
        [&](const from_rank::replica& one) { notice(m_replicas.add(one, index, tasks().size()).value_or("")); },
        [&](const from_rank::position& one) { m_collectives.record(index, one, now); },
        [](const from_rank::before_collective& /*for_the_gate*/) {},
        [&](const auto& one)
        {
            take(reporter, one, now);
            publish(reporter);
            take_arrivals(now);
        }};
    std::visit(
        [&](const auto& one)
        {
            if constexpr (requires { one.cell; })
            {
                if (one.cell == m_number)
                {
                    act_on(one);
                }
            }
        },
        report);
}

void cell_run::take(task& one, const from_rank::started& /*report*/, time_point /*now*/)
{
    if (one.state != task::phase::starting)
    {
        return;
    }
    one.state = task::phase::running;
    if (m_stop && one.was_asked_to_stop())
    {
        m_stop->interrupt_late(one, m_processes);
    }
}

void cell_run::take(task& one, const from_rank::gathered& report, time_point /*now*/)
{
    one.gathered = shorten(report.text, 200);
}

void cell_run::take(task& one, const from_rank::loaded& /*report*/, time_point /*now*/)
{
    one.has_names = true;
}

void cell_run::take(task& one, const from_rank::error& report, time_point now)
{
    if (one.was_asked_to_stop())
    {
        one.end(task::phase::stopped, now);
    }
    else if (one.is_active())
    {
        fail(one,
             {.summary = report.summary,
              .traceback = report.traceback,
              .signature = report.signature,
              .exit_code = report.exit_code},
             now);
    }
}

void cell_run::take(task& one, const from_rank::finished& report, time_point now)
{
    one.stage = report.hosts_store ? task::progress::hosting_store : task::progress::reported;
    one.abort_collectives_at = report.hosts_store ? now + 1s : never;
    one.response = std::min(one.response, task::stop_response::asked);
    one.notes = report.notes;
    if (!one.is_active())
    {
        return;
    }
    if (!report.value.empty() && (one.member == 0 || !m_policy.tasks_are_independent()))
    {
        m_log->append(event::value{.task = shown_index(one), .bundle = report.value});
    }
    if (report.results_path.empty())
    {
        succeed(one, now);
        return;
    }
    one.results_request = m_transfer.fetch(one.index, one.slot, report.results_path);
    one.fetches.insert(one.results_request);
}

void cell_run::take(task& one, const from_rank::handling& report, time_point /*now*/)
{
    using enum task::stop_response;
    if (one.stage == task::progress::working && one.was_asked_to_stop())
    {
        const auto while_handling = report.waits_for_peer ? handling_but_waiting : handling;
        one.response = report.is_handling ? while_handling : asked;
    }
}

void cell_run::take(task& one, const from_rank::saving& /*report*/, time_point now)
{
    one.is_saving = true;
    one.spared_until = now + cell_stop::silence_while_saving;
}

void cell_run::take(task& one, const from_rank::saved& report, time_point now)
{
    one.is_saving = false;
    one.spared_until = now;
    if (!report.path.empty())
    {
        one.fetches.insert(m_transfer.fetch(one.index, one.slot, report.path));
    }
}

void cell_run::take_arrivals(time_point now)
{
    for (auto& arrived : m_transfer.take_arrivals())
    {
        on_arrival(std::move(arrived), now);
    }
}

void cell_run::on_arrival(data_transfer::arrival arrived, time_point now)
{
    auto& one = m_tasks.at(arrived.task);
    if (one.fetches.erase(arrived.request) == 0)
    {
        return;
    }
    const bool is_save = arrived.request != one.results_request;
    if (is_save && arrived.data)
    {
        one.saves.push_back(std::move(arrived.data));
    }
    else if (is_save)
    {
        notice(fmt::format("what {} saved is lost: {}", name_ranks(m_request.options.noun(), {shown_index(one)}),
                           arrived.problem));
    }
    else if (arrived.data)
    {
        one.results = std::move(arrived.data);
        succeed(one, now);
    }
    else
    {
        failure fault;
        fault.summary = "its results could not be brought back: " + arrived.problem;
        fail(one, fault, now);
    }
    publish(one);
}

void cell_run::on_exit(task& ended, time_point now)
{
    auto ending = m_processes.at(ended.process).ending.value_or(failure());
    m_processes.forget(ended.process);
    m_tasks.on_exit(ended);
    ended.is_saving = false;
    ended.response = std::min(ended.response, task::stop_response::asked);

    const auto& options = m_request.options;
    const bool was_clean = ending.summary.empty() && ending.signal == 0 && ending.exit_code == 0;
    const bool owes_results =
        ended.member == 0 ? options.has_results() : !options.gather.empty() && !options.is_sweep();
    const auto meaning = ended.was_asked_to_stop() && could_come_from_a_stop(ending)
                             ? policy::exit_meaning::expected
                             : m_policy.meaning_of_exit(ended, was_clean);
    if (meaning == policy::exit_meaning::expected)
    {
        ended.end(task::phase::stopped, now);
    }
    else if (meaning == policy::exit_meaning::failure)
    {
        fail(ended, ending, now);
    }
    else if (owes_results)
    {
        ending.summary = "it exited before handing over its results, as os._exit() does; use sys.exit()";
        fail(ended, ending, now);
    }
    else
    {
        ended.end(task::phase::done, now);
    }
    publish(ended);
    m_log->append(event::output_ended{shown_index(ended)});
    m_free_slots.insert(ended.slot);
}

void cell_run::succeed(task& one, time_point now)
{
    // A rank that reaches the end of the cell after a Stop has succeeded. After a peer's failure, none has.
    const bool fell_with_peer = one.was_asked_to_stop() && !(m_stop && is_by_user(m_stop->reason()));
    one.end(fell_with_peer ? task::phase::stopped : task::phase::done, now);
}

void cell_run::fail(task& one, failure fault, time_point now)
{
    one.state = task::phase::failed;
    one.ended_at = now;
    one.fault = std::move(fault);
    one.fault.order = ++m_failures;
    one.problem = shorten(split(describe_failure("", one.fault), '\n').front(), 120);
    const auto reason = one.fault.is_lost_peer() ? stop_reason::lost_peer : stop_reason::failure;
    if (m_policy.failure_stops_others())
    {
        stop(reason, now);
    }
    else if (m_request.options.per_trial > 1)
    {
        m_trial_stops.try_emplace(one.trial, m_number, m_request.options, m_policy, reason, now, one.trial);
    }
}

void cell_run::publish(const task& one)
{
    const auto width = static_cast<std::size_t>(m_request.options.per_trial);
    m_log->append(event::task_changed{
        width == 1 ? static_cast<const task_status&>(one)
                   : status_of_trial(std::span(tasks()).subspan(static_cast<std::size_t>(one.trial) * width, width))});
}

std::vector<task> cell_run::shown_tasks() const
{
    const int width = m_request.options.per_trial;
    return width == 1 ? tasks() : merge_trials(tasks(), width, *m_request.sources);
}

void cell_run::answer(int index, const to_rank::answer& given)
{
    const bool has_members = m_request.options.per_trial > 1;
    for (auto* one : m_tasks.live())
    {
        if (shown_index(*one) == index && (!has_members || one->question == given.request))
        {
            one->question = 0;
            m_processes.tell({one->process}, given);
            return;
        }
    }
}

void cell_run::notice(const std::string& text)
{
    if (!text.empty() && m_notices.insert(text).second)
    {
        m_log->append(event::notice{text});
    }
}

void cell_run::interrupt(time_point now)
{
    if (++m_interrupts > 1 && m_stop)
    {
        m_stop->hurry();
    }
    stop(stop_reason::interrupt, now);
}

void cell_run::stop(stop_reason reason, time_point now)
{
    // An interrupt that comes as the last rank leaves must not cost the results.
    if (m_state == state::needs_job_to_end)
    {
        return;
    }
    if (is_by_user(reason))
    {
        m_restarts_left = 0;
    }
    // Once the real cause is known, there is no need to wait for it.
    const bool has_found_cause =
        m_stop && m_stop->is_pending() && m_stop->reason() == stop_reason::lost_peer && reason == stop_reason::failure;
    if (!m_stop || has_found_cause)
    {
        m_stop.emplace(m_number, m_request.options, m_policy, reason, now);
        // A quick save is over before anyone could read the failure, and the cell's error follows it.
        m_show_failure_at = is_by_user(reason) ? never : now + 500ms;
    }
    m_log->append(event::stopping{.since = m_stop->began_at(), .was_interrupted = m_interrupts > 0});
}

void cell_run::tick(time_point now)
{
    if (now >= m_timeout_at)
    {
        m_timeout_at = never;
        stop(stop_reason::timeout, now);
    }
    if (m_state == state::restarting && !can_restart())
    {
        m_state = state::needs_job_to_end;
    }
    if (m_state == state::restarting && m_nodes.is_ready())
    {
        restart(now);
    }
    if (m_state != state::running)
    {
        return;
    }
    if (m_stop)
    {
        m_stop->advance(m_tasks, m_processes, m_log->is_full(), now);
        show_failure_early(now);
    }
    else
    {
        fill_free_slots(now);
    }
    stop_failed_trials(now);
    watch_ranks(now);
    m_policy.release(m_number, m_tasks, m_processes, is_stopping(), now);
    settle();
}

time_point cell_run::next_deadline(time_point now) const
{
    if (m_state != state::running)
    {
        return m_timeout_at;
    }
    // Whether a step is held back depends on several deadlines of each rank, so a stop is simply looked at often.
    auto next = std::min(
        {m_timeout_at, m_measure_memory_at, m_ask_positions_at, m_stop || !m_trial_stops.empty() ? now + 25ms : never});
    for (const auto* one : m_tasks.live())
    {
        next = std::min(next, one->is_busy() ? never : one->abort_collectives_at);
    }
    return next;
}

void cell_run::show_failure_early(time_point now)
{
    if (now >= m_show_failure_at &&
        m_tasks.any_live([](const task& one) { return one.is_saving || one.is_handling_stop(); }))
    {
        m_show_failure_at = never;
        const auto report = judge_now("").report;
        notice(fmt::format("{}\n{}", report.headline, trim(report.cause.traceback)));
    }
}

void cell_run::stop_failed_trials(time_point now)
{
    std::erase_if(m_trial_stops, [&](const auto& entry)
                  { return !m_tasks.any_live([&](const task& one) { return one.trial == entry.first; }); });
    for (auto& [trial, its_stop] : m_trial_stops)
    {
        its_stop.advance(m_tasks, m_processes, m_log->is_full(), now);
    }
}

void cell_run::watch_ranks(time_point now)
{
    if (now >= m_measure_memory_at)
    {
        m_measure_memory_at = now + 1s;
        m_outbox.broadcast(to_agent::measure_memory{});
    }
    if (now < m_ask_positions_at)
    {
        return;
    }
    m_ask_positions_at = now + collective_watch::ask_every;
    if (m_policy.tasks_are_independent() || tasks().size() < 2 || m_stop)
    {
        return;
    }
    if (const auto stall = m_collectives.check(tasks(), *m_request.sources, now))
    {
        m_log->append(event::notice{*stall});
    }
    if (const auto words = m_collectives.check_pace(tasks().size()))
    {
        m_log->append(event::straggler{*words});
    }
    m_processes.tell(m_tasks.processes_where([](const task& one) { return one.state == task::phase::running; }),
                     to_rank::report_position{.cell = m_number});
}

void cell_run::settle()
{
    const auto is_awaited = [&](const task& one) { return m_policy.waits_for(one); };
    if (m_tasks.any_live([&](const task& one) { return is_awaited(one) && !(m_stop && m_stop->has_given_up_on(one)); }))
    {
        return;
    }
    if (m_tasks.live().empty() && can_restart())
    {
        m_state = state::restarting;
        m_nodes.restart();
    }
    else if (m_tasks.any_live(is_awaited) || m_tasks.live().size() < tasks().size())
    {
        m_state = state::needs_job_to_end;
    }
    else
    {
        conclude(judge_now(""));
    }
}

bool cell_run::can_restart() const
{
    return m_failures > 0 && m_restarts_left > 0;
}

void cell_run::restart(time_point now)
{
    const auto report = judge_now("").report;
    notice(fmt::format("{}{}\nStarting all the ranks again (restart {} of {}).{}", report.details, report.headline,
                       m_nodes.restart_count(), m_request.options.restarts,
                       m_had_inner_cell ? describe_undone(m_inner_changes) : ""));
    m_had_inner_cell = false;
    m_inner_changes.clear();
    // The next attempt may fail at once, and must not push out what hours of training left.
    if (seconds_of_saved_work(tasks(), now) > seconds_of_saved_work(m_earlier_tasks, now))
    {
        m_earlier_tasks = tasks();
    }
    --m_restarts_left;
    m_failures = 0;
    m_stop.reset();
    m_collectives = {};
    m_replicas = {};
    m_log->append(event::straggler{});
    m_state = state::running;
    start_tasks(tasks().size(), now);
}

void cell_run::on_job_ended(const std::string& lost, const std::string& remarks, time_point now)
{
    const bool was_launched = m_state != state::waiting_for_nodes;
    const bool was_needed =
        !was_launched || m_policy.keeps_processes() ||
        std::ranges::any_of(tasks(), [](const task& one) { return one.state != task::phase::done; });
    for (auto* one : m_tasks.live())
    {
        one->end(task::phase::stopped, now);
        publish(*one);
    }
    auto result = judge_now(was_needed ? lost : "");
    if (result.how == verdict::ending::failed)
    {
        result.report.details += remarks;
    }
    if (result.how != verdict::ending::ok && was_launched)
    {
        result.report.details += m_policy.describe_end_of_job(m_request.options, !lost.empty());
    }
    conclude(std::move(result));
}

cell_outcome cell_run::outcome() const
{
    cell_outcome left{
        .request = m_request, .result = m_verdict, .tasks = shown_tasks(), .earlier_tasks = m_earlier_tasks};
    for (auto& one : left.tasks)
    {
        if (m_policy.tasks_are_independent() && one.state != task::phase::done)
        {
            one.own_error = judge_trial(one, *m_request.sources);
        }
    }
    return left;
}

void cell_run::abandon()
{
    conclude({.how = verdict::ending::interrupted, .report = {}});
}

verdict cell_run::judge_now(const std::string& lost) const
{
    circumstances known{
        .tasks_are_independent = m_policy.tasks_are_independent(), .stopped_by = {}, .lost = lost, .cut_short = {}};
    if (m_stop)
    {
        known.stopped_by = m_stop->reason();
        known.cut_short = {m_stop->cut_short().begin(), m_stop->cut_short().end()};
    }
    for (auto& index : known.cut_short)
    {
        index /= m_request.options.per_trial;
    }
    return judge(shown_tasks(), m_request, known);
}

void cell_run::conclude(verdict result)
{
    m_state = state::finished;
    m_verdict = std::move(result);
    m_transfer.withdraw();
    m_log->append(event::ended{.succeeded = m_verdict.how == verdict::ending::ok});
}
} // namespace xdist
