#include "supervisor/stops/cell_stop.hpp"

#include <algorithm>

#include "platform/signals.hpp"

namespace xdist
{
cell_stop::cell_stop(int cell, const cell_options& options, const policy& rules, stop_reason reason, time_point now,
                     std::optional<int> trial)
    : m_cell(cell), m_trial(trial), m_policy(rules), m_reason(reason), m_began_at(now),
      m_grace_ends_at(now + duration_of(options.grace)), m_has_results(options.has_results()),
      m_plan(rules.steps_to_stop(reason), now)
{
}

void cell_stop::hurry()
{
    m_plan.hurry();
    for (auto& [index, plan] : m_plans)
    {
        plan.hurry();
    }
}

void cell_stop::advance(task_table& tasks, process_table& processes, bool are_reports_unread, time_point now)
{
    // Ranks that only wait for each other will never finish, so they get no grace.
    const bool is_anyone_at_work =
        tasks.any_live([&](const task& one) { return concerns(one) && one.response == task::stop_response::handling; });
    // Each round takes one step for every task that has one due, so that ranks which are equally far act together.
    while (true)
    {
        std::map<stop_action, std::vector<task*>> round;
        for (auto* one : tasks.live())
        {
            if (!concerns(*one))
            {
                continue;
            }
            auto& plan = m_plans.try_emplace(one->index, m_plan).first->second;
            const auto action = plan.due(now);
            const bool has_grace = are_reports_unread || (one->is_handling_stop() && is_anyone_at_work);
            if (action && m_policy.waits_for(*one) &&
                (*action < stop_action::abort_collectives || !is_spared(*one, has_grace, now)))
            {
                plan.take(now);
                round[*action].push_back(one);
            }
        }
        if (round.empty())
        {
            return;
        }
        for (const auto& [action, due] : round)
        {
            carry_out(action, due, tasks, processes, now);
        }
    }
}

bool cell_stop::has_given_up_on(const task& one) const
{
    const auto found = m_plans.find(one.index);
    return found != m_plans.end() && found->second.next_due() == never;
}

bool cell_stop::is_spared(const task& one, bool has_grace, time_point now) const
{
    return !m_plan.is_hurried() &&
           ((has_grace && now < m_grace_ends_at) || !one.fetches.empty() || now < one.spared_until);
}

void cell_stop::carry_out(stop_action action, const std::vector<task*>& due, task_table& tasks,
                          process_table& processes, time_point now)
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
        else if (action == stop_action::kill_if_starting && one->state == task::phase::starting)
        {
            processes.send_signal({one->process}, SIGKILL);
        }
        else if (action == stop_action::save_results && one->is_in_cell() && m_has_results && !m_plan.is_hurried())
        {
            processes.tell({one->process}, to_rank::save{.cell = m_cell});
            // A rank that holds the GIL will never answer.
            one->spared_until = now + 1s;
        }
        else if (action == stop_action::terminate || action == stop_action::kill)
        {
            end_process(*one, action == stop_action::kill ? SIGKILL : SIGTERM, processes, now);
        }
    }
    interrupt(running, processes);
    if (action == stop_action::abort_collectives)
    {
        abort_collectives(due, tasks, processes, now);
    }
    m_state = std::max(m_state, state::begun);
}

void cell_stop::interrupt(const std::vector<int>& running, process_table& processes) const
{
    // Every stack is taken first, because a rank that leaves its collective would move its peers on.
    processes.send_signal(running, stack_signal);
    processes.send_signal(running, m_policy.interrupt_signal());
    processes.tell(running, to_rank::stopping{.cell = m_cell});
}

void cell_stop::interrupt_late(const task& started, process_table& processes) const
{
    processes.send_signal({started.process}, m_policy.interrupt_signal());
    processes.tell({started.process}, to_rank::stopping{.cell = m_cell});
}

void cell_stop::abort_collectives(const std::vector<task*>& due, task_table& tasks, process_table& processes,
                                  time_point now)
{
    if (m_state >= state::collectives_aborted)
    {
        return;
    }
    m_state = state::collectives_aborted;
    processes.tell(tasks.processes_where([](const task& /*one*/) { return true; }), to_rank::abort_collectives{});
    // If this step was held back until the next is due, the ranks still get time to come out of their collectives.
    if (m_plans.at(due.front()->index).due(now))
    {
        for (auto* one : tasks.live())
        {
            one->spared_until = std::max(one->spared_until, now + 5s);
        }
    }
}

void cell_stop::end_process(task& one, int signal, process_table& processes, time_point now)
{
    // A rank that has failed is running its own clean-up, and gets until SIGKILL for it.
    if (signal == SIGKILL || (one.is_busy() && one.state != task::phase::failed))
    {
        if (one.is_handling_stop() || one.is_saving)
        {
            m_cut_short.insert(one.index);
        }
        processes.send_signal({one.process}, signal);
    }
    one.spared_until = now + 2s;
}
} // namespace xdist
