// How a run ends, by itself or when it is stopped.
#include "platform/signals.hpp"
#include "run/run.hpp"

namespace xdist
{
void run::interrupt(time_point now)
{
    if (is_finished())
    {
        return;
    }
    if (std::exchange(m_interrupted, true) && m_stop)
    {
        m_stop->hurry();
    }
    stop(stop_reason::interrupt, now);
}

void run::stop(stop_reason reason, time_point now)
{
    const bool all_ended = is_launched() && m_next_trial == (m_request.options.is_sweep() ? m_members.size() : 0) &&
                           std::ranges::none_of(m_members, &member::is_active);
    // An interrupt that comes as the last rank leaves must not cost the results.
    if (all_ended && m_disbanding)
    {
        return;
    }
    if (!m_stop || (m_stop->reason() == stop_reason::lost_peer && reason == stop_reason::failure))
    {
        m_stop.emplace(reason, is_group(), now);
    }
}

void run::carry_out(stop_action action)
{
    for (auto& one : m_members)
    {
        one.asked_to_stop = one.asked_to_stop || one.is_active();
    }
    m_reached = action;
    if (action != stop_action::interrupt)
    {
        return;
    }
    // All stacks first: a rank that leaves would move its peers on.
    const auto running =
        processes_where([](const member& one) { return one.state == member::phase::running && !one.reported; });
    m_crew.signal(running, stack_signal);
    m_crew.signal(running, SIGINT);
    m_crew.tell(running, {{"type", "stopping"}});
    if (!is_group())
    {
        m_crew.signal(processes_where([](const member& one) { return one.state == member::phase::starting; }), SIGKILL);
    }
}

bool run::is_spared(const member& one, time_point now) const
{
    // Ranks that only wait for each other will never finish.
    const auto is_at_work = [](const member& other) { return other.is_handling && !other.waits_for_peer; };
    const bool has_grace = one.is_handling && m_stop &&
                           now < m_stop->began_at() + duration_of(m_request.options.grace) &&
                           (is_at_work(one) || std::ranges::any_of(m_members, is_at_work));
    return m_stop && !m_stop->is_hurried() && (has_grace || one.is_awaited() || now < one.spared_until);
}

void run::end_those_due(time_point now)
{
    if (!m_stop)
    {
        return;
    }
    auto& plan = *m_stop;
    show_failure_early(now);
    // Ranks that all handle the Stop may need their process group for it.
    const auto is_stuck = [&](const member& one) { return one.is_busy() && !is_spared(one, now); };
    if (is_group() && m_reached >= stop_action::sever && !m_has_severed && std::ranges::any_of(m_members, is_stuck))
    {
        m_has_severed = true;
        m_crew.tell(processes_where([](const member& one) { return !one.exited; }), {{"type", "sever"}});
        // If this was put off, they still get their time to come free.
        for (auto& one : m_members)
        {
            one.spared_until = m_reached > stop_action::sever ? std::max(one.spared_until, now + 5s) : one.spared_until;
        }
    }
    for (const auto& [process, index] : m_by_process)
    {
        auto& one = m_members[index];
        const bool may_stay = one.exited || (is_group() && !one.is_busy());
        if (may_stay || m_reached < stop_action::terminate || one.reached >= m_reached)
        {
            continue;
        }
        plan.keep_waiting(now);
        while (one.reached < m_reached && !is_spared(one, now))
        {
            take_next_step(one, now);
        }
    }
}

void run::take_next_step(member& one, time_point now)
{
    const bool can_save = m_request.options.has_results() && one.state == member::phase::running && !one.reported;
    if (can_save && m_stop && !m_stop->is_hurried() && !std::exchange(one.asked_to_save, true))
    {
        m_crew.tell({one.process}, {{"type", "save"}});
        // One that holds the GIL will never answer.
        one.spared_until = now + 1s;
        return;
    }
    one.reached = one.reached < stop_action::terminate ? stop_action::terminate : stop_action::kill;
    // A rank that has failed is running its own clean-up, and gets until SIGKILL for it.
    if (one.reached == stop_action::kill || (one.is_busy() && one.state != member::phase::failed))
    {
        one.was_cut_short = one.was_cut_short || one.is_handling || one.is_saving;
        m_crew.signal({one.process}, one.reached == stop_action::kill ? SIGKILL : SIGTERM);
    }
    one.spared_until = now + 2s;
}

void run::release_finished(time_point now)
{
    if (is_group())
    {
        return;
    }
    const bool peers_at_work =
        !m_request.options.is_sweep() && !m_stop &&
        std::ranges::any_of(m_members, [](const member& one) { return !one.reported && !one.exited; });
    std::vector<int> leaving;
    for (const auto& [process, index] : m_by_process)
    {
        auto& one = m_members[index];
        if (!one.reported || one.released || one.is_awaited())
        {
            continue;
        }
        if (!one.lingers || !peers_at_work)
        {
            one.released = true;
            leaving.push_back(process);
        }
        else if (now >= one.sever_at)
        {
            // A peer that waits for it in a collective must fail, as it would had the process ended.
            one.sever_at = never;
            m_crew.tell({process}, {{"type", "sever"}});
        }
    }
    m_crew.tell(leaving, {{"type", "release"}});
}

void run::settle(time_point now)
{
    const auto any_exited = [&] { return std::ranges::any_of(m_members, &member::exited); };
    const auto is_settled = [&](const auto& entry)
    {
        const auto& one = m_members[entry.second];
        return one.exited || (is_group() && one.reported && !one.is_awaited());
    };
    if (m_disbanding || !std::ranges::all_of(m_by_process, is_settled))
    {
        return;
    }
    if (is_group() && !any_exited())
    {
        m_crew.tell(processes_where([](const member& one) { return one.results != nullptr || !one.saves.empty(); }),
                    {{"type", "release"}});
        conclude("", "", now);
    }
    else
    {
        disband();
    }
}

void run::disband()
{
    if (!std::exchange(m_disbanding, true))
    {
        m_crew.disband();
    }
}

void run::on_disbanded(const std::string& lost, const std::string& remarks, time_point now)
{
    m_disbanding = true;
    const bool was_needed =
        !is_launched() || is_group() ||
        std::ranges::any_of(m_members, [](const member& one) { return one.state != member::phase::done; });
    for (auto& one : m_members)
    {
        end(one, member::phase::stopped, now);
    }
    conclude(was_needed ? lost : "", remarks, now);
    if (!m_verdict || m_verdict->how == verdict::ending::ok || !is_group() || !is_launched())
    {
        return;
    }
    m_verdict->report.details +=
        concat("The group '", m_request.options.group, "' has ended",
               lost.empty() ? ", because a rank died or could not be freed" : "", ". Its variables are gone.\n");
}

void run::conclude(const std::string& lost, const std::string& remarks, time_point now)
{
    if (is_finished())
    {
        return;
    }
    auto result = judge(m_members, m_request, m_stop ? std::optional(m_stop->reason()) : std::nullopt, lost);
    if (result.how == verdict::ending::failed)
    {
        result.report.details += remarks;
    }
    m_request.payload.reset();
    if (is_launched())
    {
        if (result.how == verdict::ending::ok || m_request.options.is_sweep())
        {
            show_values(now);
        }
        output().finish();
    }
    const auto summary = render_summary(panel_state(now), m_request.options.is_sweep());
    m_panel_changed = m_panel_changed || summary.text != m_panel.text;
    m_panel = summary;
    m_verdict = std::move(result);
}
} // namespace xdist
