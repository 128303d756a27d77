#include "view/cell_view.hpp"

#include "messages/raw_message.hpp"
#include "output/line_kinds.hpp"

namespace xdist
{
namespace
{
constexpr auto batch_interval = 20ms;
constexpr auto panel_interval = 200ms;
constexpr std::size_t bytes_in_live_tabs = 48 * limits::kib;
constexpr std::size_t bytes_in_final_tabs = 512 * limits::kib;

/// The advice shows while the cell runs, since a reloaded page keeps the panel as last saved, and gets no more output.
std::string advice_on_reloading(const cell_options& options, const fs::path& log_folder)
{
    if (!options.background.empty())
    {
        return fmt::format("Stop only detaches. After a reload of the page, run %distributed attach {} again.",
                           options.background);
    }
    return fmt::format("After a reload of the page this cell runs on, but shows no more. Its output is all in {}, and "
                       "%distributed logs shows it once the cell has ended.",
                       log_folder.string());
}
} // namespace

cell_view::cell_view(event_log& events, const cell_options& options, strings items, const front_end& shown_in,
                     fs::path log_folder, time_point now)
    : m_cursor(events), m_noun(options.noun()), m_can_clear(shown_in.can_clear),
      m_ignores_timings(options.view != "plain" && !options.is_sweep()),
      m_advice(advice_on_reloading(options, log_folder)), m_status(options, std::move(items), now),
      m_console(options, std::move(log_folder), now), m_screen(shown_in.notices), m_advise_at(now + 1min),
      m_panel_at(now + panel_interval)
{
}

void cell_view::catch_up(time_point now)
{
    if (m_console.is_full())
    {
        return;
    }
    for (const auto& one : m_cursor.read())
    {
        m_status.take(one.what);
        take(one.what, now);
    }
    m_console.tick(now);
}

void cell_view::take(const event::any& what, time_point now)
{
    const overloaded show{[&](const event::launched& one) { m_console.set_task_count(one.tasks); },
                          [&](const event::output& one) { m_console.write(one, now); },
                          [&](const event::output_ended& one) { m_console.flush(one.task, now); },
                          [&](const event::metrics& one) { keep(one); },
                          [&](const event::notice& one) { m_console.notice(one.text); },
                          [&](const event::value& one) { m_values[one.task] = one.bundle; },
                          [&](const event::ended& one) { finish(one, now); },
                          [&](const event::display& one)
                          {
                              if (m_console.shows(one.task))
                              {
                                  m_console.flush_errors();
                                  m_console.display(one.task, m_console.label(one.task), one.bundle.str(), one.updates,
                                                    now);
                              }
                          },
                          [&](const event::clear_output& one)
                          {
                              if (m_can_clear && m_console.shows(one.task))
                              {
                                  m_console.clear(one.task);
                              }
                          },
                          [&](const event::question& one)
                          {
                              m_console.flush(one.task, now);
                              m_console.flush_errors();
                              if (m_status.is_active(one.task))
                              {
                                  m_questions.add(one);
                              }
                          },
                          [&](const event::task_changed& one)
                          {
                              if (!one.status.is_active())
                              {
                                  m_questions.drop(one.status.index);
                              }
                              // After a restart, an earlier attempt's value must not show.
                              if (one.status.state == task_status::phase::starting)
                              {
                                  m_values.erase(one.status.index);
                              }
                          },
                          [](const auto& /*only_for_the_panel*/) {}};
    std::visit(show, what);
    if (m_open_question && !m_status.is_active(m_open_question->task))
    {
        m_open_question.reset();
    }
}

void cell_view::keep(const event::metrics& reported)
{
    const bool had_room = m_metric_bytes <= limits::metrics;
    m_metric_bytes += sizeof(reported) + reported.rows.size();
    if (m_metric_bytes <= limits::metrics)
    {
        // The rows are copied, since they may be a small part of a large buffer.
        m_metrics.push_back(
            {.task = reported.task, .names = reported.names, .rows = shared_bytes(reported.rows.str())});
    }
    else if (had_room)
    {
        m_console.notice(fmt::format("last_run().metrics has reached {}, and takes no more; the curves go on",
                                     format_bytes(limits::metrics)));
    }
}

void cell_view::show_values(time_point now)
{
    const auto key_of = [&](const shared_bytes& bundle)
    { return m_ignores_timings ? without_timings(bundle.view()) : bundle.str(); };
    std::map<std::string, std::vector<int>> tasks_by_value;
    for (const auto& [task, bundle] : m_values)
    {
        if (m_console.shows(task))
        {
            tasks_by_value[key_of(bundle)].push_back(task);
        }
    }
    for (const auto& [task, bundle] : m_values)
    {
        const auto& sharing = tasks_by_value[key_of(bundle)];
        if (!sharing.empty() && sharing.front() == task)
        {
            m_console.display(task, fmt::format("[{}] ", name_ranks(m_noun, sharing)), bundle.str(), "", now);
        }
    }
}

void cell_view::finish(const event::ended& end, time_point now)
{
    m_has_ended = true;
    m_console.flush_all(now);
    if (end.succeeded || m_status.is_sweep())
    {
        show_values(now);
    }
    m_console.finish(now);
    auto state = m_status.as_panel(std::min(now, end.at));
    state.panes = m_console.draw_tabs(bytes_in_final_tabs);
    const auto summary = render_summary(state, m_status.is_sweep());
    m_panel_changed = m_panel_changed || summary.text != m_panel.text;
    m_panel = summary;
}

void cell_view::refresh_panel(time_point now)
{
    if (now < m_panel_at || m_has_ended)
    {
        return;
    }
    auto state = m_status.as_panel(now);
    state.live_lines = m_console.live_lines();
    state.footer = now >= m_advise_at ? m_advice : "";
    state.panes = m_console.draw_tabs(bytes_in_live_tabs);
    auto fresh = render_live(state);
    // A large panel is redrawn less often, so that it takes at most 100 kB a second.
    m_panel_at = now + std::max<clock::duration>(panel_interval, std::ssize(fresh.detail) * 10us);
    m_panel_changed = m_panel_changed || fresh.detail != m_panel.detail;
    m_panel = std::move(fresh);
}

bool cell_view::has_output(time_point now) const
{
    return m_panel_changed || !m_questions.empty() || now >= m_screen.redraw_at() || m_console.has_output();
}

std::vector<cell_output> cell_view::take_output(time_point now)
{
    refresh_panel(now);
    if (!m_has_ended && !m_console.is_full() && !(has_output(now) && now >= m_batch_at))
    {
        return {};
    }
    m_batch_at = now + batch_interval;
    const auto question = m_questions.take(now);
    // The kernel waits at a prompt, so all that came before the prompt must show first.
    auto batch = m_screen.pass(m_console.take_output(), now, m_has_ended || question);
    const bool panel_changed = std::exchange(m_panel_changed, false);
    if (!batch.empty() && batch.front().what == cell_output::kind::clear)
    {
        batch.insert(batch.begin() + 1, m_panel);
    }
    else if (panel_changed)
    {
        batch.push_back(m_panel);
    }
    if (question)
    {
        m_open_question = question;
        batch.push_back({.what = cell_output::kind::prompt,
                         .text = m_console.label(question->task) + question->prompt,
                         .detail = question->password ? "password" : "",
                         .task = question->task});
    }
    return batch;
}

time_point cell_view::next_deadline(time_point now) const
{
    return std::min(m_panel_at, std::max(m_batch_at, has_output(now) ? now : m_screen.redraw_at()));
}

void cell_view::on_answered(time_point now)
{
    if (const auto answered = std::exchange(m_open_question, std::nullopt))
    {
        m_questions.answered(answered->task, now);
    }
}
} // namespace xdist
