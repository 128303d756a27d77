#include "view/cell_status.hpp"

#include <algorithm>

#include "messages/raw_message.hpp"
#include "view/best_trial.hpp"
#include "view/evaluations.hpp"

namespace xdist
{
cell_status::cell_status(const cell_options& options, strings items, time_point now)
    : m_noun(options.noun()), m_grace(options.grace), m_is_in_background(!options.background.empty()),
      m_is_split(!options.split.empty()), m_items(std::move(items)), m_started_at(now), m_curves(options.is_sweep())
{
}

void cell_status::take(const event::any& what)
{
    const auto task_at = [&](int index) -> known_task& { return m_tasks.at(static_cast<std::size_t>(index)); };
    const overloaded note{[&](const event::waiting& one) { m_waiting = one.reason; },
                          [&](const event::sending& one)
                          {
                              m_waiting = fmt::format("sending {} to {}", format_bytes(one.bytes),
                                                      counted(static_cast<std::size_t>(one.nodes), "node"));
                          },
                          [&](const event::launched& one)
                          {
                              m_waiting.clear();
                              m_tasks.resize(static_cast<std::size_t>(one.tasks));
                          },
                          [&](const event::task_changed& one) { task_at(one.status.index).status = one.status; },
                          [&](const event::memory_measured& one) { task_at(one.task).measured = one; },
                          [&](const event::stopping& one) { m_stop = one; },
                          [&](const event::metrics& one) { m_curves.take(one); },
                          [&](const event::straggler& one) { m_straggler = one.text; },
                          [](const auto& /*other*/) {}};
    std::visit(note, what);
}

bool cell_status::have_names_arrived() const
{
    const auto count = std::ranges::count_if(m_tasks, [](const known_task& one) { return one.status.has_names; });
    return count > 0 && (is_sweep() || std::cmp_equal(count, m_tasks.size()));
}

panel cell_status::as_panel(time_point now) const
{
    panel state;
    state.noun = m_noun;
    state.seconds = seconds_between(m_started_at, now);
    state.waiting = m_tasks.empty() ? m_waiting : describe_stop(now);
    state.straggler = m_straggler;
    state.charts = draw_charts(m_curves);
    state.evaluations = draw_evaluations(m_curves);
    const bool is_short = now - m_started_at < 2s && !is_sweep() && !m_is_in_background;
    if (is_short || m_is_split)
    {
        return state;
    }
    for (std::size_t index = 0; index < m_tasks.size(); ++index)
    {
        state.rows.push_back(row_of(index, now));
    }
    // The cell's error counts a rank that only lost its peer as stopped, once another rank has failed by itself.
    const auto is_cause = [](const known_task& one)
    { return one.status.state == task_status::phase::failed && !one.status.has_lost_peer(); };
    const bool has_cause = !is_sweep() && std::ranges::any_of(m_tasks, is_cause);
    for (std::size_t index = 0; has_cause && index < m_tasks.size(); ++index)
    {
        state.rows[index].state = m_tasks[index].status.has_lost_peer() ? "stopped" : state.rows[index].state;
    }
    // A running sweep shows only its live trials, so the others need no marks yet.
    if (is_sweep() && std::ranges::none_of(m_tasks, [](const known_task& one) { return one.status.is_active(); }))
    {
        strings gathered;
        for (const auto& one : m_tasks)
        {
            gathered.push_back(one.status.state == task_status::phase::done ? one.status.gathered : "");
        }
        for (const auto& [index, mark] : marks_of_trials(gathered))
        {
            state.rows.at(index).note += "  " + mark;
            state.rows.at(index).stands_out = true;
        }
    }
    return state;
}

panel_row cell_status::row_of(std::size_t index, time_point now) const
{
    const auto& [status, measured] = m_tasks[index];
    const auto& ending = status.problem.empty() && status.gathered != "pruned" ? status.gathered : status.problem;
    const auto has_line = [&](const metric& one) { return one.lines.contains(static_cast<int>(index)); };
    const bool is_drawn = is_sweep() && std::ranges::any_of(m_curves.metrics(), has_line);
    return {.index = static_cast<int>(index),
            .state = status.gathered == "pruned" ? "pruned" : status.state_name(),
            .device = status.device,
            .seconds = status.seconds(now),
            .memory = status.is_active() ? measured.memory : 0,
            .gpu_memory = status.is_active() ? measured.gpu_memory : 0,
            .note =
                is_sweep() ? fmt::format("{}{}{}", m_items.at(index), ending.empty() ? "" : " → ", trim(ending)) : "",
            .colour = is_drawn ? colour_of_trial(static_cast<int>(index)) : nullptr};
}

std::string cell_status::describe_stop(time_point now) const
{
    if (!m_stop || now < m_stop->since + 500ms)
    {
        return "";
    }
    std::vector<int> saving;
    std::vector<int> handling;
    for (const auto& [status, measured] : m_tasks)
    {
        if (status.is_saving || status.is_handling_stop())
        {
            (status.is_saving ? saving : handling).push_back(status.index);
        }
    }
    strings parts;
    if (!handling.empty())
    {
        parts.push_back(
            fmt::format("{} still handling the interrupt, for up to {} s", name_ranks(m_noun, handling), m_grace));
    }
    if (!saving.empty())
    {
        parts.push_back(name_ranks(m_noun, saving) + " saving results");
    }
    return parts.empty()
               ? ""
               : fmt::format("{}{}", join(parts, "; "), m_stop->was_interrupted ? " (a third Stop kills)" : "");
}
} // namespace xdist
