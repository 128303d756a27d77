#include "supervisor/stops/trial_stop.hpp"

#include <algorithm>

#include "platform/signals.hpp"

namespace xdist
{
trial_stop::trial_stop(const cell_context& cell, stop_reason reason, time_point now)
    : m_cell(cell), m_processes(cell.job.processes), m_reason(reason),
      m_grace_ends_at(now + duration_of(cell.request.options.grace)),
      m_plans(static_cast<std::size_t>(cell.ranks_in_trial()), stop_plan(cell.rules.steps_to_stop(reason), now))
{
}

void trial_stop::hurry(bool still_saves)
{
    m_still_saves = still_saves;
    std::ranges::for_each(m_plans, &stop_plan::hurry);
}

void trial_stop::advance(std::vector<task>& ranks, time_point now)
{
    // Ranks that only wait for each other will never finish, so they get no grace.
    const bool is_anyone_at_work =
        std::ranges::find(ranks, task::stop_response::handling, &task::response) != ranks.end();
    // While reports are unread, a rank may be handling the stop unheard, so every rank gets its grace.
    const bool are_reports_unread = m_cell.log->is_full();
    // Each round takes one step for every task that has one due, so that ranks which are equally far act together.
    while (true)
    {
        std::map<stop_action, std::vector<task*>> round;
        for (auto& one : ranks)
        {
            auto& plan = m_plans.at(static_cast<std::size_t>(one.index));
            const auto action = plan.due(now);
            const bool has_grace = are_reports_unread || (one.is_handling_stop() && is_anyone_at_work);
            if (action && one.is_live() && m_cell.rules.waits_for(one) &&
                (*action < stop_action::abort_collectives || !is_spared(one, has_grace, now)))
            {
                plan.take(now);
                round[*action].push_back(&one);
            }
        }
        if (round.empty())
        {
            return;
        }
        for (const auto& [action, due] : round)
        {
            carry_out(action, due, ranks, now);
        }
    }
}

bool trial_stop::is_spared(const task& one, bool has_grace, time_point now) const
{
    const bool is_saving = !one.fetches.empty() || (one.is_saving && now < one.spared_until) || now < one.answer_due_at;
    const bool is_given_time = (has_grace && now < m_grace_ends_at) || now < one.spared_until;
    return (is_saving && m_still_saves) || (is_given_time && !plan_of(one).is_hurried());
}

void trial_stop::carry_out(stop_action action, const std::vector<task*>& due, std::vector<task>& ranks, time_point now)
{
    std::vector<int> running;
    for (auto* one : due)
    {
        if (action == stop_action::begin && one->is_active())
        {
            one->response = std::max(one->response, task::stop_response::asked);
        }
        else if (action == stop_action::interrupt && one->is_in_cell())
        {
            running.push_back(one->process);
        }
        else if (action == stop_action::terminate_if_starting && one->state == task::phase::starting)
        {
            m_processes.send_signal({one->process}, end_if_starting_signal);
        }
        else if (action == stop_action::save_results && one->is_in_cell() &&
                 (m_cell.request.options.has_results() || one->is_training) && m_still_saves)
        {
            m_processes.tell({one->process}, to_rank::save{.cell = m_cell.number});
            // The wait for the save is short, since a rank that holds the GIL will never answer.
            one->answer_due_at = now + 1s;
        }
        else if (action == stop_action::terminate || action == stop_action::kill)
        {
            end_process(*one, action == stop_action::kill ? SIGKILL : SIGTERM, now);
        }
    }
    interrupt(running);
    if (action == stop_action::abort_collectives)
    {
        abort_collectives(*due.front(), ranks, now);
    }
    m_state = std::max(m_state, state::begun);
}

void trial_stop::interrupt(const std::vector<int>& running) const
{
    // Every stack is taken first, because a rank that leaves its collective would move its peers on.
    m_processes.send_signal(running, stack_signal);
    m_processes.send_signal(running, m_cell.rules.interrupt_signal());
    m_processes.tell(running, to_rank::stopping{.cell = m_cell.number});
}

void trial_stop::interrupt_late(const task& started) const
{
    m_processes.send_signal({started.process}, m_cell.rules.interrupt_signal());
    m_processes.tell({started.process}, to_rank::stopping{.cell = m_cell.number});
}

void trial_stop::abort_collectives(const task& first_due, std::vector<task>& ranks, time_point now)
{
    if (std::exchange(m_state, state::collectives_aborted) == state::collectives_aborted)
    {
        return;
    }
    // If this step was held back until the next step is due, the ranks still get time to leave their collectives.
    const bool was_held_back = plan_of(first_due).due(now).has_value();
    std::vector<int> living;
    for (auto& one : ranks)
    {
        if (one.is_live())
        {
            living.push_back(one.process);
            one.spared_until = was_held_back ? std::max(one.spared_until, now + 5s) : one.spared_until;
        }
    }
    m_processes.tell(living, to_rank::abort_collectives{});
}

void trial_stop::end_process(task& one, int signal, time_point now)
{
    // A rank that has failed is running its own clean-up, and gets until SIGKILL to finish.
    if (signal == SIGKILL || (one.is_busy() && one.state != task::phase::failed))
    {
        if (one.is_handling_stop() || one.is_saving)
        {
            m_cut_short.insert(one.index);
        }
        m_processes.send_signal({one.process}, signal);
    }
    one.spared_until = now + 2s;
}
} // namespace xdist
