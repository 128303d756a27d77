#pragma once

#include <map>
#include <set>
#include <vector>

#include "options/cell_options.hpp"
#include "output/line_assembler.hpp"
#include "output/rank_logs.hpp"
#include "view/cell_output.hpp"
#include "view/token_bucket.hpp"

namespace xdist
{
/// One cell's output: labels lines, and batches them within Jupyter's rate limits.
/// A stream that floods shows its start, and its end once it calms down.
class console
{
public:
    /// `log_folder` is where the user is sent for what is not shown.
    console(const cell_options& options, fs::path log_folder, time_point now);

    /// Call before any output, since `show=` may count from the end.
    void set_task_count(int count);
    void write(int task, std::size_t stream, std::string_view bytes, time_point now);
    /// An update has the `id` of the display that it replaces.
    void display(int task, const std::string& label, std::string bundle, const std::string& updated_id, time_point now);
    void clear(int task);
    void notice(const std::string& text);
    /// Shows all that `task` has written, finished or not.
    void flush(int task);
    void flush_all();
    /// Call once, at the end of the cell.
    void finish();

    void tick(time_point now);
    /// Each task's unfinished line, or in a flood its latest, with its label.
    strings live_lines() const;
    bool has_output() const { return !m_output.empty(); }
    /// Whether the caller should stop writing until `take_output`.
    bool is_full() const;
    std::vector<cell_output> take_output();

    std::string label(int task) const;
    bool shows(int task) const { return !m_shown || m_shown->contains(task); }

private:
    struct stream_state
    {
        int task;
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
    std::string& batch(cell_output::kind what);

    std::string m_noun;
    bool m_throttle;
    /// Without a value, every task is shown.
    std::optional<std::set<int>> m_shown;
    fs::path m_log_folder;
    std::map<std::pair<int, std::size_t>, stream_state> m_streams;
    std::vector<cell_output> m_output;
    std::size_t m_pending_bytes = 0;
    bool m_has_noticed_binary = false;

    token_bucket m_text_budget;
    token_bucket m_display_budget;
    std::size_t m_flooding = 0;
    time_point m_window_start;
    std::map<std::pair<int, std::string>, cell_output> m_late_updates;
    std::size_t m_dropped_displays = 0;
};
} // namespace xdist
