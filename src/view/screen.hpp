#pragma once

#include <deque>
#include <vector>

#include "platform/time.hpp"
#include "view/cell_output.hpp"

namespace xdist
{
/// What the cell shows. A front end can only clear a whole cell, so when one task clears its output,
/// this clears the cell and shows the latest of the others' again.
class screen
{
public:
    /// `shown` is what the kernel has put on the cell's stderr by itself.
    explicit screen(const std::string& shown);

    /// The outputs for the front end. After a task's `clear` it holds them back until a redraw is due,
    /// which is at once for the `last` ones, and then they begin with a `clear` of the whole cell.
    std::vector<cell_output> pass(std::vector<cell_output> outputs, time_point now, bool last);
    time_point redraw_at() const { return m_is_stale ? m_may_redraw_at : never; }

private:
    void keep(const cell_output& output);
    void remove(const cell_output& clear);
    std::vector<cell_output> redraw(time_point now);

    std::deque<cell_output> m_kept;
    std::size_t m_kept_bytes = 0;
    bool m_forgot_some = false;
    bool m_is_stale = false;
    time_point m_may_redraw_at;
};
} // namespace xdist
