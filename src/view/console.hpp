#pragma once

#include <map>
#include <set>
#include <vector>

#include "events/events.hpp"
#include "options/cell_options.hpp"
#include "output/line_assembler.hpp"
#include "output/rank_logs.hpp"
#include "view/cell_output.hpp"
#include "view/error_folding.hpp"
#include "view/tabs.hpp"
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
    void write(const event::output& written, time_point now);
    /// For an update, `updated_id` is the id of the display to replace.
    void display(int task, const std::string& label, std::string bundle, const std::string& updated_id, time_point now);
    void clear(int task);
    void notice(const std::string& text);
    /// Ends the unfinished lines of `task`.
    void flush(int task, time_point now);
    /// Shows the lines that wait for other ranks to write them too.
    void flush_errors() { show_errors(never); }
    void flush_all(time_point now);
    /// Call once, at the end of the cell.
    void finish(time_point now);

    void tick(time_point now);
    /// Each task's unfinished line, or in a flood its latest, with its label.
    strings live_lines() const;
    /// With `view=tabs`, the lines go to the tabs and not to the output.
    drawing draw_tabs(std::size_t bytes) const { return m_tabs ? m_tabs->draw(bytes) : drawing(); }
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
        /// What the stream's shown lines have taken from the budgets.
        double spent = 0;
        bool flooding = false;
        std::string tail;
        std::size_t lines_held = 0;
        std::size_t recent_bytes = 0;
    };

    /// A task, a rank within its trial, and a stream.
    using stream_key = std::tuple<int, int, std::size_t>;

    stream_state& state_of(const stream_key& key);
    void take_line(stream_state& state, std::string_view line, time_point now);
    void show_bar(const stream_state& state, std::string_view bar, time_point now);
    void show_errors(time_point now);
    void add_line(stream_state& state, std::string_view line);
    /// Returns false, and spends nothing, if there is no room for the line.
    bool spend_on(stream_state& state, std::string_view line);
    void hold_line(stream_state& state, std::string_view line);
    void end_flood(stream_state& state);
    std::string& batch(cell_output::kind what);

    std::string m_noun;
    bool m_throttle;
    /// Without a value, every task is shown.
    std::optional<std::set<int>> m_shown;
    fs::path m_log_folder;
    bool m_tidies;
    bool m_is_sweep;
    bool m_has_members;
    error_folding m_errors;
    std::optional<tabs> m_tabs;
    std::map<stream_key, stream_state> m_streams;
    std::vector<cell_output> m_output;
    std::size_t m_pending_bytes = 0;
    bool m_has_noticed_binary = false;

    token_bucket m_text_budget;
    token_bucket m_start_budget;
    token_bucket m_display_budget;
    std::size_t m_flooding = 0;
    time_point m_window_start;
    std::map<std::pair<int, std::string>, cell_output> m_late_updates;
    std::size_t m_dropped_displays = 0;
};
} // namespace xdist
