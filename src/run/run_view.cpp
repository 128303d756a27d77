// What a run gives the front end.
#include "run/run.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr auto batch_interval = 20ms;
constexpr auto panel_interval = 200ms;
constexpr auto panel_delay = 2s;
} // namespace

void run::notice(const std::string& text)
{
    // Every rank tends to say the same thing.
    if (is_launched() && m_notices.insert(text).second)
    {
        output().notice(text);
    }
}

void run::show_failure_early(time_point now)
{
    // A quick save is over before anyone could read this, and the cell's error follows it.
    if (!m_stop || m_stop->is_by_user() || now < m_stop->began_at() + 500ms || describe_stop(now).empty() ||
        std::exchange(m_has_shown_failure, true))
    {
        return;
    }
    const auto report = judge(m_members, m_request, m_stop->reason(), "").report;
    notice(concat(report.headline, '\n', trim(report.cause.traceback)));
}

std::string run::describe_stop(time_point now) const
{
    if (!m_stop || now < m_stop->began_at() + 500ms)
    {
        return "";
    }
    std::vector<int> saving;
    std::vector<int> handling;
    for (const auto& one : m_members)
    {
        if (one.is_saving || one.is_handling)
        {
            (one.is_saving ? saving : handling).push_back(one.index);
        }
    }
    const std::string noun = m_request.options.noun();
    strings parts;
    if (!handling.empty())
    {
        parts.push_back(concat(name_ranks(noun, handling), " still handling the interrupt, for up to ",
                               m_request.options.grace, " s"));
    }
    if (!saving.empty())
    {
        parts.push_back(name_ranks(noun, saving) + " saving results");
    }
    return parts.empty() ? "" : concat(join(parts, "; "), m_interrupted ? " (Stop again to kill)" : "");
}

panel run::panel_state(time_point now) const
{
    panel state{.noun = m_request.options.noun(),
                .rows = {},
                .seconds = seconds_between(m_started_at, now),
                .waiting = m_stop && is_launched() ? describe_stop(now) : m_waiting,
                .live_lines = m_console ? m_console->live_lines() : strings()};
    if (now - m_started_at < panel_delay && !m_request.options.is_sweep())
    {
        return state;
    }
    if (m_request.options.on_slurm() && m_request.payload && is_launched() &&
        std::ranges::all_of(m_members, [](const member& one) { return one.state == member::phase::starting; }))
    {
        state.waiting = concat("sending ", format_bytes(m_request.payload->size()), " to each of ",
                               counted(m_hosts.size(), "node"));
    }
    for (const auto& one : m_members)
    {
        auto& row = state.rows.emplace_back(one.row(now));
        if (m_request.options.is_sweep())
        {
            row.note = m_request.items.at(static_cast<std::size_t>(one.index));
        }
        if (m_request.options.is_sweep() && one.state == member::phase::failed)
        {
            row.note += " →" + shorten(split(describe_failure("", one.fault), '\n').front(), 120);
        }
    }
    return state;
}

void run::refresh_panel(time_point now)
{
    if (now < m_panel_at || is_finished())
    {
        return;
    }
    m_panel_at = now + panel_interval;
    if (now >= m_sample_at && is_launched())
    {
        m_sample_at = now + 1s;
        m_crew.sample();
    }
    auto fresh = render_live(panel_state(now));
    m_panel_changed = m_panel_changed || fresh.detail != m_panel.detail;
    m_panel = std::move(fresh);
}

void run::show_values(time_point now)
{
    std::map<std::string_view, std::vector<int>> ranks_by_value;
    for (const auto& one : m_members)
    {
        if (!one.value.empty() && output().shows(one.index))
        {
            ranks_by_value[one.value].push_back(one.index);
        }
        output().flush(one.index);
    }
    for (const auto& one : m_members)
    {
        if (const auto found = ranks_by_value.find(one.value);
            found != ranks_by_value.end() && found->second.front() == one.index)
        {
            output().display(one.index, concat('[', name_ranks(m_request.options.noun(), found->second), "] "),
                             one.value, "", now);
        }
    }
}

bool run::has_events(time_point now) const
{
    const bool has_output =
        m_panel_changed || !m_prompts.empty() || now >= m_screen.redraw_at() || (m_console && m_console->has_events());
    return is_finished() || is_backed_up() || (has_output && now >= m_batch_at);
}

std::vector<cell_event> run::take_events(time_point now)
{
    if (!has_events(now))
    {
        return {};
    }
    m_batch_at = now + batch_interval;
    auto prompt = m_prompts.take(now);
    // The kernel waits at a prompt, so all that came before it must show first.
    auto events =
        m_screen.pass(m_console ? m_console->take_events() : std::vector<cell_event>(), now, is_finished() || prompt);
    const bool panel_changed = std::exchange(m_panel_changed, false);
    if (!events.empty() && events.front().what == cell_event::kind::clear)
    {
        events.insert(events.begin() + 1, m_panel);
    }
    else if (panel_changed)
    {
        events.push_back(m_panel);
    }
    if (prompt)
    {
        events.push_back(std::move(*prompt));
    }
    return events;
}
} // namespace xdist
