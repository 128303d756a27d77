#include "supervisor/cell/trial.hpp"

#include <csignal>

#include "platform/signals.hpp"
#include "supervisor/cell/shown_trial.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
bool could_come_from_a_stop(const failure& ending)
{
    const int signal = ending.signal;
    return (signal == 0 || signal == SIGTERM || signal == SIGKILL || signal == SIGINT ||
            signal == end_if_starting_signal) &&
           !ending.out_of_memory;
}

void note_handling(task& one, const from_rank::handling& report)
{
    using enum task::stop_response;
    if (one.stage == task::progress::working && one.was_asked_to_stop())
    {
        const auto while_handling = report.waits_for_peer ? handling_but_waiting : handling;
        one.response = report.is_handling ? while_handling : asked;
    }
}

void note_saving(task& one, bool is_saving, time_point now)
{
    one.is_saving = is_saving;
    one.answer_due_at = {};
    one.spared_until = is_saving ? now + silence_while_saving : now;
}
} // namespace

trial::trial(cell_context& cell, int index)
    : m_cell(cell), m_index(index), m_ranks(static_cast<std::size_t>(cell.ranks_in_trial()))
{
    for (int rank = 0; auto& one : m_ranks)
    {
        one.index = rank++;
        one.selected = is_among(cell.request.options.ranks, one.index, cell.ranks_in_trial());
        one.share = share_of(cell.request.options, one.index, cell.ranks_in_trial());
    }
}

void trial::start(int first_slot, time_point now)
{
    const auto& job = m_cell.job;
    for (auto& one : m_ranks)
    {
        one.slot = first_slot + one.index;
        one.process = m_cell.rules.process_for(one.slot, job.processes);
        auto& process = job.processes.at(one.process);
        one.state = task::phase::starting;
        one.pid = process.pid;
        one.device = trim(job.nodes.host_of(one.slot) + ' ' + job.nodes.device_of(one.slot));
        one.started_at = now;
        publish(one);

        const auto held = std::exchange(process.held, {});
        if (held.dropped() > 0)
        {
            m_cell.notice(fmt::format("a rank printed too much between cells; the first {} were dropped",
                                      format_bytes(held.dropped())));
        }
        for (const auto& [stream, bytes] : held.pieces())
        {
            on_output(one, stream, shared_bytes(bytes));
        }
    }
    if (!m_cell.request.module.empty())
    {
        send_cell();
    }
}

void trial::send_cell()
{
    const auto& request = m_cell.request;
    // Ranks that get the same order share one message.
    std::map<std::pair<bool, result_share>, std::vector<int>> by_order;
    for (const auto& one : m_ranks)
    {
        by_order[{one.selected, one.share}].push_back(one.process);
    }
    for (const auto& [differences, processes] : by_order)
    {
        m_cell.job.processes.begin_cell(processes, m_cell.transfer.sent_as(), request.options.grace,
                                        {.cell = m_cell.number,
                                         .module = request.module,
                                         .data_path = m_cell.transfer.path_for_ranks(),
                                         .snapshot_path = request.snapshot ? request.snapshot->path() : "",
                                         .selected = differences.first,
                                         .owes_pulled = differences.second.pulled,
                                         .owes_gathered = differences.second.gathered,
                                         .trial = m_cell.shows_trials() ? std::optional(m_index) : std::nullopt,
                                         .source = request.source,
                                         .description = request.description});
    }
}

void trial::on_output(task& writer, process_stream stream, const shared_bytes& bytes)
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
    m_cell.log->append(event::output{.task = shown_index(writer),
                                     .stream = static_cast<std::size_t>(stream),
                                     .bytes = bytes,
                                     .member = shown_member(writer)});
}

void trial::on_report(task& reporter, const from_rank::message& report, time_point now)
{
    const overloaded act_on{
        [&](const from_rank::started& one) { take(reporter, one, now); },
        [&](const from_rank::error& one) { take(reporter, one, now); },
        [&](const from_rank::finished& one) { take(reporter, one, now); },
        [&](const from_rank::gathered& one) { reporter.gathered = shorten(one.text, 200); },
        [&](const from_rank::loaded& /*one*/) { reporter.has_names = true; },
        [&](const from_rank::handling& one) { note_handling(reporter, one); },
        [&](const from_rank::saving& /*one*/) { note_saving(reporter, true, now); },
        [&](const from_rank::saved& /*one*/) { note_saving(reporter, false, now); },
        [&](const from_rank::packed& one)
        { reporter.fetches[m_cell.transfer.fetch(reporter.process, reporter.slot, one.path)] = one; },
        [&](const from_rank::meet& one) { m_shared_work.take(reporter, one); },
        [&](const from_rank::propose& one) { m_shared_work.take(reporter, one); },
        [&](const auto& /*about_steps*/) { take_steps(reporter, report, now); }};
    std::visit(act_on, report);
    publish(reporter);
}

void trial::on_claim(const task& one, const from_rank::claim& report)
{
    m_shared_work.take(one, report);
}

void trial::on_pass_on(const task& one, const from_rank::pass_on& report)
{
    m_shared_work.take(one, report, m_ranks);
}

void trial::take_steps(task& one, const from_rank::message& report, time_point now)
{
    const overloaded act_on{
        [&](const from_rank::training& news)
        {
            one.is_training = true;
            one.trains_with_peers = news.has_peers;
            m_autosaves.on_first_step(now);
        },
        [&](const from_rank::save_soon& /*news*/) { m_autosaves.hurry(now); },
        [&](const from_rank::steps_made& answer)
        { m_landing ? m_landing->take(one.process, answer) : m_autosaves.take(one.process, answer); },
        [&](const from_rank::landed& /*news*/) { m_landing ? m_landing->on_landed(one.process) : void(); },
        [&](const from_rank::autosaved& news) { m_autosaves.take(one.process, news); },
        [](const auto& /*other*/) {}};
    std::visit(act_on, report);
}

void trial::take(task& one, const from_rank::started& /*report*/, time_point /*now*/)
{
    if (one.state != task::phase::starting)
    {
        return;
    }
    one.state = task::phase::running;
    if (m_stop && one.was_asked_to_stop())
    {
        m_stop->interrupt_late(one);
    }
}

void trial::take(task& one, const from_rank::error& report, time_point now)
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

void trial::take(task& one, const from_rank::finished& report, time_point now)
{
    one.stage = task::progress::reported;
    one.hosts_store = report.hosts_store;
    one.has_spare = report.has_spare;
    one.weights = report.weights.empty() ? one.weights : report.weights;
    one.abort_collectives_at = now + 1s;
    one.response = std::min(one.response, task::stop_response::asked);
    one.notes = report.notes;
    if (!one.is_active())
    {
        return;
    }
    if (!report.value.empty() && shown_member(one) == 0)
    {
        m_cell.log->append(event::value{.task = shown_index(one), .bundle = report.value});
    }
    // A rank that reaches the end of the cell after a Stop has succeeded. After a peer's failure, none has.
    const bool fell_with_peer = one.was_asked_to_stop() && !(m_stop && is_by_user(m_stop->reason()));
    one.end(fell_with_peer ? task::phase::stopped : task::phase::done, now);
}

void trial::on_arrival(task& sender, data_transfer::arrival arrived, time_point now)
{
    const auto fetch = sender.fetches.extract(arrived.request);
    if (!fetch)
    {
        return;
    }
    const auto& announced = fetch.mapped();
    m_cell.job.processes.tell({sender.process},
                              to_rank::answer{.request = announced.request,
                                              .text = arrived.data ? std::nullopt : std::optional(arrived.problem)});
    if (arrived.data)
    {
        auto described = announced.described.empty() ? entry() : entry_in(announced.described);
        described.attempt = m_cell.attempt;
        sender.has_delivered = sender.has_delivered || !announced.is_save;
        sender.weights = announced.is_save ? sender.weights : described.weights;
        m_cell.results.add({.is_save = announced.is_save,
                            .attempt = m_cell.attempt,
                            .task = shown_index(sender),
                            .member = shown_member(sender),
                            .seconds = sender.seconds(now),
                            .data = std::move(arrived.data),
                            .described = std::move(described)});
    }
    else if (announced.is_save)
    {
        m_cell.notice(fmt::format("what {} saved did not get here: {}",
                                  name_ranks(m_cell.request.options.noun(), {shown_index(sender)}), arrived.problem));
    }
    else
    {
        // The rank now saves them on the disk.
        note_saving(sender, true, now);
        failure fault;
        fault.summary = "its results could not be brought back: " + arrived.problem;
        fail(sender, fault, now);
        publish(sender);
    }
}

void trial::on_exit(task& ended, time_point now)
{
    auto ending = m_cell.job.processes.at(ended.process).ending.value_or(failure());
    m_cell.job.processes.forget(ended.process);
    ended.stage = task::progress::exited;
    // An agent sends what it has fetched before it reports the exit, so open fetches will never arrive.
    ended.fetches.clear();
    ended.is_saving = ended.has_spare = false;
    ended.response = std::min(ended.response, task::stop_response::asked);

    const bool was_clean = ending.summary.empty() && ending.signal == 0 && ending.exit_code == 0;
    const auto meaning = ended.was_asked_to_stop() && could_come_from_a_stop(ending)
                             ? policy::exit_meaning::expected
                             : m_cell.rules.meaning_of_exit(ended, was_clean);
    const bool is_in_debt = ended.share.is_owed() && !ended.has_delivered;
    if (meaning == policy::exit_meaning::failure)
    {
        fail(ended, ending, now);
    }
    else if (is_in_debt && (meaning == policy::exit_meaning::success || ended.state == task::phase::done))
    {
        ending.summary = was_clean ? "it exited before handing over its results, as os._exit() does; use sys.exit()"
                                   : "it ended before its results had arrived";
        fail(ended, ending, now);
    }
    else
    {
        ended.end(meaning == policy::exit_meaning::success ? task::phase::done : task::phase::stopped, now);
    }
    publish(ended);
    m_cell.log->append(event::output_ended{shown_index(ended)});
}

void trial::fail(task& one, failure fault, time_point now)
{
    one.state = task::phase::failed;
    one.ended_at = now;
    one.fault = std::move(fault);
    one.fault.order = ++m_cell.failures;
    one.problem = one.fault.is_lost_peer() ? task_status::lost_peer
                                           : shorten(split(describe_failure("", one.fault), '\n').front(), 120);
    if (m_cell.rules.failure_stops_others())
    {
        stop(one.fault.is_lost_peer() ? stop_reason::lost_peer : stop_reason::failure, now);
    }
}

void trial::stop(stop_reason reason, time_point now)
{
    if (is_by_user(reason) && !m_stop && std::ranges::any_of(m_ranks, &task::is_training))
    {
        if (!m_landing)
        {
            m_landing.emplace(m_cell, m_ranks, now);
            m_landing_for = reason;
        }
        return;
    }
    end_landing(now);
    // Once the real cause of a lost connection is known, the stop need not wait for that cause any longer.
    const bool has_found_cause =
        m_stop && m_stop->is_pending() && m_stop->reason() == stop_reason::lost_peer && reason == stop_reason::failure;
    if (!m_stop || has_found_cause)
    {
        m_stop.emplace(m_cell, reason, now);
    }
}

void trial::end_landing(time_point now)
{
    if (m_landing)
    {
        m_landing.reset();
        m_stop.emplace(m_cell, m_landing_for, now);
    }
}

void trial::hurry(bool still_saves, time_point now)
{
    if (m_stop)
    {
        m_stop->hurry(still_saves);
    }
    end_landing(now);
}

void trial::tick(time_point now)
{
    if (m_landing && m_landing->advance(m_ranks, now))
    {
        end_landing(now);
    }
    if (!m_stop && !m_landing)
    {
        m_autosaves.tick(m_ranks, now);
    }
    // The ranks of a trial that is stopping are ended by the stop, and need no error of their own.
    if (!m_stop)
    {
        m_shared_work.tick(m_ranks);
    }
    settle_spares(now);
    if (m_stop)
    {
        m_stop->advance(m_ranks, now);
    }
    m_cell.rules.release(m_cell.number, m_ranks, m_cell.job.processes, m_stop.has_value(), now);
}

/// A rank that has finished keeps its own copy of the pulled names, in case the rank that owes them never delivers,
/// or has trained other weights.
void trial::settle_spares(time_point now)
{
    if (std::ranges::none_of(m_ranks, &task::has_spare))
    {
        return;
    }
    const bool is_owed = std::ranges::any_of(
        m_ranks, [&](const task& one)
        { return (one.share.pulled || (one.share.gathered && m_cell.shows_trials())) && !one.has_delivered; });
    const auto owner = std::ranges::find_if(m_ranks, [](const task& one) { return one.share.pulled; });
    for (auto& one : m_ranks)
    {
        const bool has_other_part =
            owner != m_ranks.end() && !one.weights.empty() && !owner->weights.empty() && one.weights != owner->weights;
        if (one.has_spare && (is_owed ? m_stop.has_value() : has_other_part))
        {
            m_cell.job.processes.tell({one.process}, to_rank::save{.cell = m_cell.number});
            note_saving(one, true, now);
        }
        one.has_spare = one.has_spare && is_owed && !m_stop;
    }
}

time_point trial::next_deadline(time_point now) const
{
    // Whether a step is held back depends on several deadlines of each rank, so a stop is simply looked at often.
    auto next = m_stop || m_landing ? now + 25ms : m_autosaves.next_deadline();
    for (const auto& one : m_ranks)
    {
        next = std::min(next, one.is_live() && !one.is_busy() ? one.abort_collectives_at : never);
    }
    return next;
}

bool trial::is_awaited() const
{
    const auto may_answer = [&](const task& one)
    { return one.is_live() && m_cell.rules.waits_for(one) && !(m_stop && m_stop->has_given_up_on(one)); };
    return std::ranges::any_of(m_ranks, may_answer);
}

void trial::give_up(time_point now)
{
    for (auto& one : m_ranks)
    {
        if (one.question != 0 && one.is_live())
        {
            m_cell.job.processes.tell({one.process}, to_rank::answer{.request = one.question, .text = {}});
        }
        if (one.is_live())
        {
            const bool is_in_debt = one.state == task::phase::done && one.share.is_owed() && !one.has_delivered;
            one.state = is_in_debt ? task::phase::stopped : one.state;
            one.end(task::phase::stopped, now);
            publish(one);
        }
    }
}

void trial::publish(const task& one)
{
    m_cell.log->append(event::task_changed{m_cell.shows_trials() ? status_of_trial(m_index, m_ranks)
                                                                 : static_cast<const task_status&>(one)});
}
} // namespace xdist
