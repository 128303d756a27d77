#include "output/screen.hpp"

#include "limits.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t most_kept_bytes = 4 * limits::mib;
constexpr std::size_t most_kept_outputs = 200;

std::size_t size_of(const cell_event& output)
{
    return output.text.size() + output.detail.size();
}

std::string without_lines_of(std::string_view label, std::string_view lines)
{
    std::string rest;
    while (!lines.empty())
    {
        const auto line = lines.substr(0, std::min(lines.find('\n'), lines.size() - 1) + 1);
        rest += line.starts_with(label) ? "" : line;
        lines.remove_prefix(line.size());
    }
    return rest;
}
} // namespace

screen::screen(const std::string& shown)
{
    keep({.what = cell_event::kind::err, .text = shown, .detail = ""});
}

std::vector<cell_event> screen::pass(std::vector<cell_event> events, time_point now, bool last)
{
    for (const auto& event : events)
    {
        if (event.what == cell_event::kind::clear)
        {
            remove(event);
        }
        else
        {
            keep(event);
        }
    }
    if (!m_is_stale)
    {
        return events;
    }
    return last || now >= m_may_redraw_at ? redraw(now) : std::vector<cell_event>();
}

void screen::keep(const cell_event& output)
{
    if (output.text.empty())
    {
        return;
    }
    m_kept_bytes += size_of(output);
    if (!m_kept.empty() && output.what != cell_event::kind::display && output.what == m_kept.back().what &&
        m_kept.back().text.size() < 64 * limits::kib)
    {
        m_kept.back().text += output.text;
    }
    else
    {
        m_kept.push_back(output);
    }
    for (; m_kept.size() > 1 && (m_kept_bytes > most_kept_bytes || m_kept.size() > most_kept_outputs);
         m_kept.pop_front())
    {
        m_kept_bytes -= size_of(m_kept.front());
        m_forgot_some = true;
    }
}

void screen::remove(const cell_event& clear)
{
    m_is_stale = true;
    m_kept_bytes = 0;
    for (auto& output : std::exchange(m_kept, {}))
    {
        if (output.what != cell_event::kind::display)
        {
            output.text = without_lines_of(clear.text, output.text);
        }
        if (output.member != clear.member)
        {
            keep(output);
        }
    }
}

std::vector<cell_event> screen::redraw(time_point now)
{
    m_is_stale = false;
    std::vector<cell_event> events{{.what = cell_event::kind::clear, .text = "", .detail = ""}};
    if (m_forgot_some)
    {
        events.push_back({.what = cell_event::kind::err,
                          .text = "[distributed] earlier lines are only in the logs\n",
                          .detail = ""});
    }
    std::size_t text_bytes = 0;
    for (const auto& output : m_kept)
    {
        text_bytes += events.emplace_back(output).text.size();
    }
    // Redraws count against the server's rate limits, so they get 200 messages and 200 kB a second.
    m_may_redraw_at =
        now + std::max<clock::duration>({100ms, std::ssize(m_kept) * 5ms, static_cast<std::int64_t>(text_bytes) * 5us});
    return events;
}
} // namespace xdist
