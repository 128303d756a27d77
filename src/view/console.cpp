#include "view/console.hpp"

#include <algorithm>
#include <utility>

#include "text/utf8.hpp"

namespace xdist
{
namespace
{
// Jupyter's server drops messages past 3 MB or 3000 messages in three seconds. These budgets leave room
// for the tails of floods, and for the two stream messages that can come between any two displays.
constexpr double text_burst = 1'000'000;
constexpr double text_per_second = 200'000;
constexpr double display_burst = 400;
constexpr double displays_per_second = 100;
constexpr auto flood_window = 500ms;
constexpr std::size_t tail_bytes = 16 * limits::kib;

/// The server counts a line as JSON, in which a control or non-ASCII byte can take six.
double wire_size(std::string_view line)
{
    std::size_t size = 2;
    for (const char c : line)
    {
        size += static_cast<signed char>(c) < ' ' ? 6 : 1 + static_cast<std::size_t>(c == '"' || c == '\\');
    }
    return static_cast<double>(size);
}

cell_output::kind kind_of(std::size_t stream)
{
    return stream == 0 ? cell_output::kind::out : cell_output::kind::err;
}
} // namespace

console::console(const cell_options& options, fs::path log_folder, time_point now)
    : m_noun(options.noun()), m_throttle(options.throttle), m_log_folder(std::move(log_folder)),
      m_text_budget(text_burst, text_per_second, now), m_display_budget(display_burst, displays_per_second, now),
      m_window_start(now)
{
    if (options.show)
    {
        m_shown.emplace(options.show->begin(), options.show->end());
    }
}

void console::set_task_count(int count)
{
    for (const int index : m_shown.value_or(std::set<int>()))
    {
        if (m_shown && index < 0)
        {
            m_shown->insert(index + count);
        }
    }
}

std::string console::label(int task) const
{
    return concat('[', m_noun, ' ', task, "] ");
}

void console::write(int task, std::size_t stream, std::string_view bytes, time_point now)
{
    if (!shows(task))
    {
        return;
    }
    auto found = m_streams.find({task, stream});
    if (found == m_streams.end())
    {
        const line_assembler lines(m_throttle ? limits::shown_line : limits::unthrottled_line);
        found =
            m_streams
                .emplace(std::pair(task, stream),
                         stream_state{.task = task, .stream = stream, .label = label(task), .lines = lines, .tail = ""})
                .first;
    }
    auto& state = found->second;
    m_text_budget.refill(now);
    state.lines.feed(bytes, [&](std::string_view line) { add_line(state, line); });
    if (state.lines.saw_binary() && !std::exchange(m_has_noticed_binary, true))
    {
        notice(concat(m_noun, ' ', task, " wrote bytes that are not text; they show as ", replacement_character,
                      " and are intact in ", log_path(m_log_folder, task, stream).string()));
    }
}

void console::add_line(stream_state& state, std::string_view line)
{
    if (m_throttle && (state.flooding || !m_text_budget.has_tokens()))
    {
        hold_line(state, line);
        return;
    }
    if (m_throttle)
    {
        m_text_budget.spend(wire_size(line) + static_cast<double>(state.label.size()));
    }
    batch(kind_of(state.stream)).append(state.label).append(line).push_back('\n');
    m_pending_bytes += state.label.size() + line.size();
}

void console::hold_line(stream_state& state, std::string_view line)
{
    m_flooding += std::exchange(state.flooding, true) ? 0 : 1;
    const auto share = std::max<std::size_t>(tail_bytes / m_flooding, 256);
    ++state.lines_held;
    state.recent_bytes += state.label.size() + line.size();
    state.tail.append(state.label).append(line.size() > share ? shorten(line, share) : line).push_back('\n');
    if (state.tail.size() > 2 * share)
    {
        const auto cut = state.tail.rfind('\n', state.tail.size() - share);
        state.tail.erase(0, cut == std::string::npos ? 0 : cut + 1);
    }
}

void console::end_flood(stream_state& state)
{
    if (!std::exchange(state.flooding, false))
    {
        return;
    }
    --m_flooding;
    const auto hidden =
        std::exchange(state.lines_held, 0) - static_cast<std::size_t>(std::ranges::count(state.tail, '\n'));
    if (hidden > 0)
    {
        state.tail.insert(0, valid_utf8(concat(state.label, "… ", counted(hidden, "line"), " only in ",
                                               log_path(m_log_folder, state.task, state.stream).string(),
                                               " (throttle=off shows all) …\n")));
    }
    m_text_budget.spend(wire_size(state.tail));
    batch(kind_of(state.stream)) += std::exchange(state.tail, "");
}

void console::tick(time_point now)
{
    if (now - m_window_start < flood_window)
    {
        return;
    }
    const auto calm_bytes = seconds_between(m_window_start, now) * text_per_second /
                            static_cast<double>(2 * std::max<std::size_t>(m_flooding, 1));
    m_window_start = now;
    m_text_budget.refill(now);
    for (auto& [key, state] : m_streams)
    {
        if (static_cast<double>(std::exchange(state.recent_bytes, 0)) <= calm_bytes && m_text_budget.has_tokens())
        {
            end_flood(state);
        }
    }
    m_display_budget.refill(now);
    while (!m_late_updates.empty() && m_display_budget.has_tokens())
    {
        m_display_budget.spend(1);
        m_output.push_back(std::move(m_late_updates.extract(m_late_updates.begin()).mapped()));
    }
}

void console::display(int task, const std::string& label, std::string bundle, const std::string& updated_id,
                      time_point now)
{
    cell_output output{.what = cell_output::kind::display, .text = label, .detail = std::move(bundle), .task = task};
    m_display_budget.refill(now);
    const bool has_room = !m_throttle || m_display_budget.has_tokens();
    const auto key = std::pair(task, updated_id);
    if (!updated_id.empty() && (m_late_updates.contains(key) || (!has_room && m_late_updates.size() < 256)))
    {
        m_late_updates.insert_or_assign(key, std::move(output));
    }
    else if (has_room)
    {
        m_display_budget.spend(1);
        m_pending_bytes += output.detail.size();
        m_output.push_back(std::move(output));
    }
    else
    {
        ++m_dropped_displays;
    }
}

void console::clear(int task)
{
    // What has not been sent yet need not be, and refunding it keeps a fast animation's last frame.
    const auto unsent = std::erase_if(m_output, [&](const cell_output& output)
                                      { return output.task == task && output.what == cell_output::kind::display; });
    m_display_budget.spend(-static_cast<double>(unsent));
    std::erase_if(m_output, [&](const cell_output& output)
                  { return output.task == task && output.what == cell_output::kind::clear; });
    m_output.push_back({.what = cell_output::kind::clear, .text = label(task), .detail = "", .task = task});
}

void console::notice(const std::string& text)
{
    batch(cell_output::kind::err) += valid_utf8("[distributed] " + text + '\n');
}

void console::flush(int task)
{
    for (std::size_t stream = 0; stream < stream_names.size(); ++stream)
    {
        if (const auto found = m_streams.find({task, stream}); found != m_streams.end())
        {
            auto& state = found->second;
            state.lines.finish([&](std::string_view line) { add_line(state, line); });
            end_flood(state);
            m_streams.erase(found);
        }
    }
}

void console::flush_all()
{
    while (!m_streams.empty())
    {
        flush(m_streams.begin()->second.task);
    }
}

void console::finish()
{
    flush_all();
    for (auto& [key, output] : std::exchange(m_late_updates, {}))
    {
        m_output.push_back(std::move(output));
    }
    if (m_dropped_displays > 0)
    {
        notice(counted(m_dropped_displays, "display") + " came too fast to be shown; throttle=off shows all");
    }
}

strings console::live_lines() const
{
    strings lines;
    for (const auto& [key, state] : m_streams)
    {
        if (const auto text = state.lines.unfinished(); !text.empty())
        {
            lines.push_back(state.label + text);
        }
        else if (state.flooding)
        {
            const auto tail = trim(state.tail);
            lines.push_back(concat(shorten(without_escapes(tail.substr(tail.rfind('\n') + 1), false), 400), "  (",
                                   counted(state.lines_held, "line"), " held back)"));
        }
    }
    return lines;
}

bool console::is_full() const
{
    return m_pending_bytes > 4 * limits::mib;
}

std::string& console::batch(cell_output::kind what)
{
    // The two streams have no order between them, so alternating lines need only two messages.
    for (auto output = m_output.rbegin();
         output != m_output.rend() && output->task < 0 && output->what <= cell_output::kind::err; ++output)
    {
        if (output->what == what)
        {
            return output->text;
        }
    }
    return m_output.emplace_back(cell_output{.what = what, .text = "", .detail = ""}).text;
}

std::vector<cell_output> console::take_output()
{
    m_pending_bytes = 0;
    return std::exchange(m_output, {});
}
} // namespace xdist
