#include "view/job_panel.hpp"

#include <nlohmann/json.hpp>

#include "text/printable.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t lines_shown = 10;
constexpr std::size_t bytes_read_of_a_flood = 64 * limits::kib;

cell_options for_last_lines(cell_options options)
{
    options.view = options.view == "plain" ? options.view : "";
    options.throttle = false;
    return options;
}
} // namespace

job_panel::job_panel(const cell_options& options, strings items, time_point started_at)
    : m_options(options), m_status(options, std::move(items), started_at),
      m_console(for_last_lines(options), "the job's output", started_at)
{
}

void job_panel::take(const std::vector<event::any>& events, time_point now)
{
    std::size_t unread = 0;
    for (const auto& what : events)
    {
        const auto* output = std::get_if<event::output>(&what);
        unread += output == nullptr ? 0 : output->bytes.size();
    }
    const overloaded show{[&](const event::waiting& /*one*/) { m_is_queued = true; },
                          [&](const event::launched& one) { m_console.set_task_count(one.tasks); },
                          [&](const event::output& one)
                          {
                              const auto passed_over =
                                  std::min(one.bytes.size(), unread - std::min(unread, bytes_read_of_a_flood));
                              unread -= one.bytes.size();
                              auto rest = one;
                              rest.bytes = one.bytes.part(passed_over, one.bytes.size());
                              m_console.write(rest, now);
                          },
                          [&](const event::output_ended& one) { m_console.flush(one.task, now); },
                          [&](const event::notice& one) { m_console.notice(one.text); },
                          [&](const event::ended& one)
                          {
                              m_console.finish(now);
                              m_end = one;
                          },
                          [](const auto& /*only_for_attach*/) {}};
    for (const auto& what : events)
    {
        m_status.take(what);
        std::visit(show, what);
        take_lines();
    }
    m_console.tick(now);
    take_lines();
}

void job_panel::take_lines()
{
    for (const auto& output : m_console.take_output())
    {
        // The only displays here are finished bars.
        const auto bar = output.what == cell_output::kind::display
                             ? nlohmann::json::parse(output.detail)["data"].value("text/plain", "")
                             : "";
        const auto lines = split(trim(output.text + bar), '\n');
        for (auto line = lines.end() - static_cast<std::ptrdiff_t>(std::min(lines.size(), lines_shown));
             line != lines.end(); ++line)
        {
            m_last_lines.push_back(printable(shorten(without_escapes(*line, false), 400)));
        }
    }
    m_last_lines.erase(m_last_lines.begin(),
                       m_last_lines.end() - static_cast<std::ptrdiff_t>(std::min(m_last_lines.size(), lines_shown)));
}

cell_output job_panel::render(const std::string& error, time_point now) const
{
    const auto& name = m_options.background;
    auto state = m_status.as_panel(m_end ? std::min(now, m_end->at) : now);
    state.last_lines.assign(m_last_lines.begin(), m_last_lines.end());
    if (!m_end)
    {
        state.title = fmt::format("Background job '{}'", name);
        state.live_lines = m_console.live_lines();
        state.footer = fmt::format("%distributed attach {} shows all of it, also after a reload or a restart", name);
        return render_live(state);
    }
    state.title =
        fmt::format("Background job '{}{}", name,
                    error.empty() ? "' is done" : "': " + shorten(split(printable(error), '\n').front(), 400));
    const auto* const adds = m_options.has_results() ? " and binds its results" : "";
    state.footer =
        fmt::format("%distributed attach {} shows all of it{}", name, error.empty() ? adds : ", with the whole error");
    return render_summary(state, m_status.is_sweep());
}
} // namespace xdist
