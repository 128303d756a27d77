#pragma once

#include <optional>

#include "events/events.hpp"
#include "options/cell_options.hpp"
#include "view/panel.hpp"

namespace xdist
{
/// How a cell and its tasks stand, as far as its events have told, and what the panel says of that.
class cell_status
{
public:
    /// `items` has a few words for each trial of a sweep, and is empty for other cells.
    cell_status(const cell_options& options, strings items, time_point now);

    /// Ignores the events that are not about a state.
    void take(const event::any& what);
    bool is_active(int task) const { return m_tasks.at(static_cast<std::size_t>(task)).status.is_active(); }
    bool is_sweep() const { return !m_items.empty(); }
    /// Whether some task has the notebook's names and, unless this is a sweep, all have.
    bool have_names_arrived() const;
    panel as_panel(time_point now) const;

private:
    struct known_task
    {
        task_status status;
        event::memory_measured measured;
    };

    panel_row row_of(std::size_t index, time_point now) const;
    std::string describe_stop(time_point now) const;

    std::string m_noun;
    double m_grace;
    bool m_is_in_background;
    /// A split cell's one task is the notebook itself. Its helpers have a display of their own.
    bool m_is_split;
    strings m_items;
    time_point m_started_at;
    std::string m_waiting;
    std::optional<event::stopping> m_stop;
    std::vector<known_task> m_tasks;
    curves m_curves;
    std::string m_straggler;
};
} // namespace xdist
