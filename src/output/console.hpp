#pragma once

#include <map>
#include <set>
#include <vector>

#include "options/cell_options.hpp"
#include "output/cell_event.hpp"
#include "output/line_assembler.hpp"
#include "output/rank_logs.hpp"
#include "output/token_bucket.hpp"

namespace xdist
{
/// One cell's output: logs every byte, labels lines, and batches them within Jupyter's rate limits.
/// A stream that floods shows its start, and its end once it calms down.
class console
{
public:
    console(const cell_options& options, int members, const fs::path& log_folder, time_point now);

    void write(int member, std::size_t stream, std::string_view bytes, time_point now);
    /// An update has the `id` of the display that it replaces.
    void display(int member, const std::string& label, std::string bundle, const std::string& updated_id,
                 time_point now);
    void clear(int member);
    void notice(const std::string& text);
    /// Shows all that `member` has written, finished or not.
    void flush(int member);
    /// Call once, at the end of the cell.
    void finish();

    void tick(time_point now);
    /// Each member's unfinished line, or in a flood its latest, with its label.
    strings live_lines() const;
    bool has_events() const { return !m_events.empty(); }
    /// Whether the caller should stop writing until `take_events`.
    bool is_full() const;
    std::vector<cell_event> take_events();

    std::string label(int member) const;
    bool shows(int member) const { return !m_shown || m_shown->contains(member); }
    const rank_logs& logs() const { return m_logs; }

private:
    struct stream_state
    {
        int member;
        std::size_t stream;
        std::string label;
        line_assembler lines;
        bool flooding = false;
        std::string tail;
        std::size_t lines_held = 0;
        std::size_t recent_bytes = 0;
    };

    void add_line(stream_state& state, std::string_view line);
    void hold_line(stream_state& state, std::string_view line);
    void end_flood(stream_state& state);
    std::string& batch(cell_event::kind what);
    void notice_once(const std::string& topic, const std::string& text);

    std::string m_noun;
    bool m_throttle;
    std::optional<std::set<int>> m_shown;
    rank_logs m_logs;
    std::map<std::pair<int, std::size_t>, stream_state> m_streams;
    std::vector<cell_event> m_events;
    std::size_t m_pending_bytes = 0;
    std::set<std::string> m_noticed;

    token_bucket m_text_budget;
    token_bucket m_display_budget;
    std::size_t m_flooding = 0;
    time_point m_window_start;
    std::map<std::pair<int, std::string>, cell_event> m_late_updates;
    std::size_t m_dropped_displays = 0;
};
} // namespace xdist
