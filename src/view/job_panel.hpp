#pragma once

#include <deque>

#include "view/cell_status.hpp"
#include "view/console.hpp"

namespace xdist
{
/// All that the cell of a background job shows: one panel with its ranks, bars and last lines.
class job_panel
{
public:
    job_panel(const cell_options& options, strings items, time_point started_at);

    /// Reads only the end of a flood.
    void take(const std::vector<event::any>& events, time_point now);
    /// `error` is the job's error, or empty if there is none.
    cell_output render(const std::string& error, time_point now) const;
    /// Whether the notebook has no more to wait for: the ranks have their names, or the job stands in a queue.
    bool has_begun() const { return m_is_queued || m_status.have_names_arrived(); }

private:
    void take_lines();

    cell_options m_options;
    cell_status m_status;
    console m_console;
    std::deque<std::string> m_last_lines;
    bool m_is_queued = false;
    std::optional<event::ended> m_end;
};
} // namespace xdist
