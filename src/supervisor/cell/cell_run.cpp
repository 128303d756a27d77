#include "supervisor/cell/cell_run.hpp"

#include "errors.hpp"

namespace xdist
{
namespace
{
time_point deadline_of(const cell_options& options, time_point now)
{
    return options.timeout ? now + duration_of(*options.timeout) : never;
}

std::string describe_undone(const std::set<std::string>& changes)
{
    return fmt::format("\nThis undoes what into= cells changed: {}{}whatever they changed in place.",
                       join(strings(changes.begin(), changes.end()), ", "), changes.empty() ? "" : ", and ");
}

std::optional<int> cell_of(const from_rank::message& report)
{
    return std::visit(
        [](const auto& one) -> std::optional<int>
        {
            if constexpr (requires { one.cell; })
            {
                return one.cell;
            }
            return std::nullopt;
        },
        report);
}
} // namespace

cell_run::cell_run(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job,
                   time_point now)
    : m_cell(number, std::move(request), std::move(log), job), m_restarts_left(m_cell.request.options.restarts),
      // The wait for remote nodes, as in a scheduler's queue, does not count towards the timeout.
      m_timeout_at(job.nodes.is_remote() ? never : deadline_of(m_cell.request.options, now))
{
}

bool cell_run::prepare_nodes()
{
    if (m_preparation.advance())
    {
        return true;
    }
    if (const auto& problem = m_preparation.problem(); !problem.empty())
    {
        // For a job's first cell, throwing ends the job too, or a group would stay on nodes that cannot serve it.
        if (m_cell.number == 1)
        {
            throw usage_error(problem);
        }
        conclude(judge_now(problem));
    }
    return false;
}

void cell_run::launch(time_point now)
{
    const auto& nodes = m_cell.job.nodes;
    check_indices(m_cell.request.options, m_cell.shown_count());
    m_state = state::running;
    if (nodes.is_remote())
    {
        m_timeout_at = deadline_of(m_cell.request.options, now);
    }
    m_cell.log->append(event::launched{.tasks = m_cell.shown_count()});
    // The plan is the job's, so a group's later cells do not repeat its notices.
    for (const auto& text : m_cell.number == 1 ? nodes.plan().notices : strings())
    {
        m_cell.notice(text);
    }
    m_attempt = std::make_unique<attempt>(m_cell, now);
}

task* cell_run::task_of(int process)
{
    return m_attempt && m_state != state::finished ? m_attempt->task_of(process) : nullptr;
}

const std::vector<task>& cell_run::ranks() const
{
    static const std::vector<task> none;
    return m_attempt ? m_attempt->ranks() : none;
}

bool cell_run::on_report(task& reporter, const from_rank::message& report, time_point now)
{
    if (cell_of(report) == m_cell.number || std::holds_alternative<from_rank::steps_made>(report))
    {
        m_attempt->on_report(reporter, report, now);
        return true;
    }
    // Only a cell with into= can finish in these ranks while the job's own cell runs.
    if (const auto* inner = std::get_if<from_rank::finished>(&report); inner != nullptr && inner->cell > m_cell.number)
    {
        auto& changes = m_inner_changes ? *m_inner_changes : m_inner_changes.emplace();
        std::ranges::copy_if(split(inner->notes.view(), '\n'), std::inserter(changes, changes.end()),
                             [](const auto& one) { return !one.empty(); });
    }
    return false;
}

void cell_run::answer(int index, const to_rank::answer& given)
{
    if (m_attempt)
    {
        m_attempt->answer(index, given);
    }
}

void cell_run::interrupt(time_point now)
{
    if (++m_interrupts > 1 && m_attempt)
    {
        m_attempt->hurry(m_interrupts == 2, now);
    }
    stop(stop_reason::interrupt, now);
}

void cell_run::leave_ranks_alone(time_point now)
{
    m_restarts_left = 0;
    if (m_attempt)
    {
        m_attempt->leave_ranks_alone();
        m_cell.log->append(event::stopping{.since = now, .was_interrupted = false});
    }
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
    if (!m_stop)
    {
        m_stop = {.reason = reason, .since = now};
        // Showing a failure early waits a moment, since after a quick save the cell's error comes anyway.
        m_show_failure_at = is_by_user(reason) ? never : now + 2s;
    }
    if (m_attempt)
    {
        m_attempt->stop(reason, now);
    }
    m_cell.log->append(event::stopping{.since = m_stop->since, .was_interrupted = m_interrupts > 0});
}

void cell_run::tick(time_point now)
{
    const auto* of_trial = m_state == state::running ? m_attempt->stop_of_only_trial() : nullptr;
    if (of_trial != nullptr && !m_stop)
    {
        stop(of_trial->reason(), now);
    }
    if (now >= m_timeout_at)
    {
        m_timeout_at = never;
        stop(stop_reason::timeout, now);
    }
    if (m_state == state::restarting && !can_restart())
    {
        m_state = state::needs_job_to_end;
    }
    if (m_state == state::restarting && m_cell.job.nodes.is_ready())
    {
        restart(now);
    }
    if (m_state == state::running)
    {
        m_attempt->tick(now);
        show_failure_early(now);
        settle();
    }
}

time_point cell_run::next_deadline(time_point now) const
{
    return std::min(m_timeout_at, m_state == state::running ? m_attempt->next_deadline(now) : never);
}

void cell_run::show_failure_early(time_point now)
{
    if (now >= m_show_failure_at &&
        m_attempt->any_live([](const task& one) { return one.is_saving || one.is_handling_stop(); }))
    {
        m_show_failure_at = never;
        const auto report = judge_now("").report;
        m_cell.notice(fmt::format("{}\n{}", report.headline, trim(report.cause.traceback)));
    }
}

void cell_run::settle()
{
    if (m_attempt->is_awaited())
    {
        return;
    }
    const bool has_stuck_rank = m_attempt->any_live([&](const task& one) { return m_cell.rules.waits_for(one); });
    if (m_attempt->live_count() == 0 && can_restart())
    {
        m_state = state::restarting;
        m_cell.job.nodes.restart();
    }
    else if (has_stuck_rank || m_attempt->live_count() < ranks().size())
    {
        m_state = state::needs_job_to_end;
    }
    else
    {
        conclude(judge_now(""));
    }
}

void cell_run::restart(time_point now)
{
    const auto report = judge_now("").report;
    m_cell.notice(fmt::format("{}{}\nStarting all the ranks again (restart {} of {}).{}", report.details,
                              report.headline, ++m_cell.attempt, m_cell.request.options.restarts,
                              m_inner_changes ? describe_undone(*m_inner_changes) : ""));
    m_cell.results.keep_longest_attempt();
    m_cell.failures = 0;
    m_inner_changes.reset();
    m_stop.reset();
    m_show_failure_at = never;
    --m_restarts_left;
    m_cell.log->append(event::straggler{});
    m_state = state::running;
    m_attempt = std::make_unique<attempt>(m_cell, now);
}

void cell_run::end(const std::string& lost, const std::string& remarks, time_point now)
{
    bool was_needed = !m_attempt || m_cell.rules.keeps_processes();
    if (m_attempt)
    {
        m_attempt->give_up(now);
        was_needed = was_needed || std::ranges::any_of(m_attempt->shown_tasks(),
                                                       [](const task& one) { return one.state != task::phase::done; });
    }
    auto result = judge_now(was_needed ? lost : "");
    if (result.how == verdict::ending::failed)
    {
        result.report.details += remarks;
    }
    if (result.how != verdict::ending::ok && m_attempt)
    {
        result.report.details += m_cell.rules.describe_end_of_job(m_cell.request.options, !lost.empty());
    }
    conclude(std::move(result));
}

cell_outcome cell_run::outcome() const
{
    cell_outcome left{.request = m_cell.request,
                      .result = m_verdict,
                      .tasks = {},
                      .results = m_cell.results,
                      .last_attempt = m_cell.attempt};
    for (const auto& one : m_attempt ? m_attempt->shown_tasks() : std::vector<task>())
    {
        auto& ended = left.tasks.emplace_back(static_cast<const task_status&>(one));
        left.had_work_to_lose =
            left.had_work_to_lose || one.is_training || (one.pid != 0 && m_cell.request.options.has_results());
        ended.pid = one.pid;
        ended.notes = one.notes;
        if (m_cell.shows_trials() && one.state != task::phase::done)
        {
            ended.own_error = judge_trial(one, *m_cell.request.sources);
        }
    }
    return left;
}

verdict cell_run::judge_now(const std::string& lost) const
{
    const circumstances known{.tasks_are_independent = m_cell.shows_trials(),
                              .stopped_by = m_stop ? std::optional(m_stop->reason) : std::nullopt,
                              .lost = lost,
                              .cut_short = m_attempt ? m_attempt->cut_short() : std::vector<int>()};
    return judge(m_attempt ? m_attempt->shown_tasks() : std::vector<task>(), m_cell.request, known);
}

void cell_run::conclude(verdict result)
{
    m_state = state::finished;
    m_verdict = std::move(result);
    m_cell.transfer.withdraw();
    m_cell.log->append(event::ended{.succeeded = m_verdict.how == verdict::ending::ok});
}
} // namespace xdist
