#pragma once

#include "view/charts.hpp"
#include <deque>

namespace xdist
{
/// `view=tabs`: the latest lines of each rank, of which style rules show one rank's at a time.
class tabs
{
public:
    tabs(std::string noun, std::string log_folder);

    void add(int task, bool is_error, std::string_view text);
    void clear(int task) { m_tabs.erase(task); }
    /// The hidden buttons that remember the chosen tab. Show the buttons once, apart from the panel, since a redraw
    /// would reset them.
    std::string buttons() const;
    /// Shows about `bytes` of text in all.
    drawing draw(std::size_t bytes) const;

private:
    struct line
    {
        std::string text;
        bool is_error = false;
    };
    struct tab
    {
        std::deque<line> lines;
        std::size_t bytes = 0;
        std::uint64_t lines_ever = 0;
    };

    void draw_pane(int task, const tab& its, std::size_t bytes, drawing& all) const;

    std::string m_noun;
    std::string m_log_folder;
    std::string m_id;
    std::map<int, tab> m_tabs;
    bool m_has_more = false;
};
} // namespace xdist
