#include "view/screen.hpp"

#include "limits.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t most_kept_bytes = 4 * limits::mib;
constexpr std::size_t most_kept_outputs = 200;

std::size_t size_of(const cell_output& output)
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
    keep({.what = cell_output::kind::err, .text = shown, .detail = ""});
}

std::vector<cell_output> screen::pass(std::vector<cell_output> outputs, time_point now, bool last)
{
    for (const auto& output : outputs)
    {
        if (output.what == cell_output::kind::clear)
        {
            remove(output);
        }
        else
        {
            keep(output);
        }
    }
    if (!m_is_stale)
    {
        return outputs;
    }
    return last || now >= m_may_redraw_at ? redraw(now) : std::vector<cell_output>();
}

void screen::keep(const cell_output& output)
{
    if (output.text.empty())
    {
        return;
    }
    m_kept_bytes += size_of(output);
    if (!m_kept.empty() && output.what != cell_output::kind::display && output.what == m_kept.back().what &&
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

void screen::remove(const cell_output& clear)
{
    m_is_stale = true;
    m_kept_bytes = 0;
    for (auto& output : std::exchange(m_kept, {}))
    {
        if (output.what != cell_output::kind::display)
        {
            output.text = without_lines_of(clear.text, output.text);
        }
        if (output.task != clear.task)
        {
            keep(output);
        }
    }
}

std::vector<cell_output> screen::redraw(time_point now)
{
    m_is_stale = false;
    std::vector<cell_output> outputs{{.what = cell_output::kind::clear, .text = "", .detail = ""}};
    if (m_forgot_some)
    {
        outputs.push_back({.what = cell_output::kind::err,
                           .text = "[distributed] earlier lines are only in the logs\n",
                           .detail = ""});
    }
    std::size_t text_bytes = 0;
    for (const auto& output : m_kept)
    {
        text_bytes += outputs.emplace_back(output).text.size();
    }
    // Redraws count against the server's rate limits, so they get 200 messages and 200 kB a second.
    m_may_redraw_at =
        now + std::max<clock::duration>({100ms, std::ssize(m_kept) * 5ms, static_cast<std::int64_t>(text_bytes) * 5us});
    return outputs;
}
} // namespace xdist
