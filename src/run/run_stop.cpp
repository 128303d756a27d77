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
    const auto is_busy = [&](const member& one) { return !one.exited && (!one.reported || one.awaits_results); };
    for (auto& one : m_members)
    {
        one.asked_to_stop = one.asked_to_stop || one.is_active();
    }
    switch (action)
    {
    case stop_action::interrupt:
    {
        // All stacks first: a rank that leaves would move its peers on.
        const auto running =
            processes_where([](const member& one) { return one.state == member::phase::running && !one.reported; });
        m_crew.signal(running, stack_signal);
        m_crew.signal(running, SIGINT);
        if (!is_group())
        {
            m_crew.signal(processes_where([](const member& one) { return one.state == member::phase::starting; }),
                          SIGKILL);
        }
        break;
    }
    case stop_action::sever:
        m_crew.tell(processes_where([](const member& one) { return !one.exited; }), {{"type", "sever"}});
        break;
    case stop_action::terminate:
        // A rank that has failed is running its own clean-up, and gets until SIGKILL for it.
        m_crew.signal(
            processes_where([&](const member& one) { return is_busy(one) && one.state != member::phase::failed; }),
            SIGTERM);
        break;
    case stop_action::kill:
        m_crew.signal(processes_where([&](const member& one) { return is_busy(one) || !is_group(); }), SIGKILL);
        break;
    case stop_action::abandon: disband(); break;
    }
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
        if (!one.reported || one.released || one.awaits_results)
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
        return one.exited || (is_group() && one.reported && !one.awaits_results);
    };
    if (m_disbanding || !std::ranges::all_of(m_by_process, is_settled))
    {
        return;
    }
    if (is_group() && !any_exited())
    {
        m_crew.tell(processes_where([](const member& one) { return one.results != nullptr; }), {{"type", "release"}});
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
