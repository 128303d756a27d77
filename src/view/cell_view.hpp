#pragma once

#include "events/event_log.hpp"
#include "view/cell_status.hpp"
#include "view/console.hpp"
#include "view/prompt_queue.hpp"
#include "view/screen.hpp"

namespace xdist
{
struct front_end
{
    /// What the kernel has put on the cell's stderr already.
    std::string notices;
    bool can_clear = true;
};

/// Reads a cell's events, and turns them into batches of output for a notebook. For one thread at a time.
class cell_view
{
public:
    cell_view(event_log& events, const cell_options& options, strings items, const front_end& shown_in,
              fs::path log_folder, time_point now);

    /// Reads the new events, unless much output is waiting to be taken.
    void catch_up(time_point now);
    /// The next batch, or nothing if none is due. A question comes last in its batch.
    std::vector<cell_output> take_output(time_point now);
    /// When to call `take_output` again if no event comes.
    time_point next_deadline(time_point now) const;
    /// Whether the view has read the end of the cell.
    bool has_ended() const { return m_has_ended; }

    std::vector<event::metrics> take_metrics() { return std::move(m_metrics); }

    /// The latest question that a batch asked, until it is answered or its task has ended.
    const std::optional<event::question>& open_question() const { return m_open_question; }
    void on_answered(time_point now);

private:
    void take(const event::any& what, time_point now);
    void keep(const event::metrics& reported);
    void show_values(time_point now);
    void finish(const event::ended& end, time_point now);
    void refresh_panel(time_point now);
    bool has_output(time_point now) const;

    event_log::cursor m_cursor;
    std::string m_noun;
    bool m_can_clear;
    /// Whether results that differ only in their timings show once.
    bool m_ignores_timings;
    std::string m_advice;
    cell_status m_status;
    console m_console;
    screen m_screen;
    prompt_queue m_questions;
    std::optional<event::question> m_open_question;
    /// Each task's last expression.
    std::map<int, shared_bytes> m_values;
    std::vector<event::metrics> m_metrics;
    std::size_t m_metric_bytes = 0;
    cell_output m_panel{.what = cell_output::kind::live, .text = "", .detail = ""};
    bool m_panel_changed = false;
    bool m_has_ended = false;
    time_point m_advise_at;
    time_point m_panel_at;
    time_point m_batch_at;
};
} // namespace xdist
