#include "view/console.hpp"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "output/line_kinds.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
// Jupyter's server drops messages past 3 MB or 3000 messages in three seconds. These budgets leave room
// for the tails of floods, and for the two stream messages that can come between any two displays.
constexpr double text_burst = 1'000'000;
constexpr double text_per_second = 200'000;
// One stream can spend the whole text budget before the others begin, so streams' starts have a budget of their own.
constexpr double start_of_stream = 1000;
constexpr double start_burst = 256 * start_of_stream;
constexpr double starts_per_second = 20 * start_of_stream;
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
      m_tidies(options.view != "plain"), m_is_sweep(options.is_sweep()), m_has_members(options.per_trial > 1),
      m_text_budget(text_burst, text_per_second, now), m_start_budget(start_burst, starts_per_second, now),
      m_display_budget(display_burst, displays_per_second, now), m_window_start(now)
{
    if (options.show)
    {
        m_shown.emplace(options.show->begin(), options.show->end());
    }
    if (options.view == "tabs")
    {
        m_output.push_back(
            {.what = cell_output::kind::still, .text = "", .detail = m_tabs.emplace(m_noun, m_log_folder).buttons()});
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
    const auto shown = m_shown ? std::ranges::count_if(*m_shown, [](int index) { return index >= 0; }) : count;
    // No line waits for other trials, since a sweep's trials do not run in step.
    m_errors.expect(m_is_sweep ? 1 : static_cast<std::size_t>(shown));
}

std::string console::label(int task) const
{
    return fmt::format("[{} {}] ", m_noun, task);
}

console::stream_state& console::state_of(const stream_key& key)
{
    if (const auto found = m_streams.find(key); found != m_streams.end())
    {
        return found->second;
    }
    const auto [task, member, stream] = key;
    stream_state fresh{.task = task,
                       .stream = stream,
                       .label = m_has_members ? fmt::format("[{} {} rank {}] ", m_noun, task, member) : label(task),
                       .lines = line_assembler(m_throttle ? limits::shown_line : limits::unthrottled_line),
                       .tail = ""};
    return m_streams.emplace(key, std::move(fresh)).first->second;
}

void console::write(const event::output& written, time_point now)
{
    const auto& [task, stream, bytes, member] = written;
    if (!shows(task))
    {
        return;
    }
    auto& state = state_of({task, member, stream});
    m_text_budget.refill(now);
    m_start_budget.refill(now);
    state.lines.feed(bytes.view(), [&](std::string_view line) { take_line(state, line, now); });
    if (state.lines.saw_binary() && !std::exchange(m_has_noticed_binary, true))
    {
        notice(fmt::format("{} {} wrote bytes that are not text; they show as {} and are intact in {}", m_noun, task,
                           replacement_character, log_path(m_log_folder, task, stream).string()));
    }
}

void console::take_line(stream_state& state, std::string_view line, time_point now)
{
    if (m_tidies && is_routine(line))
    {
        return;
    }
    const bool is_tidied = state.stream == 1 && m_tidies;
    const auto bar = is_tidied ? length_of_bar(line) : 0;
    const bool is_finished_bar = bar > 0 && bar == line.size();
    // What was written while a bar stood on the line gets a line of its own. The bar is drawn again after it.
    line.remove_prefix(is_finished_bar ? 0 : bar);
    if (m_tabs)
    {
        m_tabs->add(state.task, state.stream == 1 && !is_finished_bar,
                    fmt::format("{}{}", m_has_members ? state.label : "", line));
    }
    else if (is_finished_bar)
    {
        show_bar(state, trim(line), now);
    }
    else if (is_tidied && !m_has_members)
    {
        m_errors.add(state.task, line, now);
        show_errors(now);
    }
    else
    {
        add_line(state, line);
    }
}

/// A finished bar becomes a display: front ends show stderr as an error, and stdout must hold only the ranks' stdout.
void console::show_bar(const stream_state& state, std::string_view bar, time_point now)
{
    const nlohmann::json bundle{
        {"data", {{"text/plain", bar}}}, {"metadata", nlohmann::json::object()}, {"id", nullptr}, {"update", false}};
    display(state.task, state.label, bundle.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), "", now);
}

void console::show_errors(time_point now)
{
    for (const auto& folded : m_errors.take_due(now))
    {
        // A folded line counts against the first of its ranks.
        auto& state = state_of({std::ranges::min(folded.tasks), 0, 1});
        const auto own_label = state.label;
        state.label = folded.tasks.size() == 1 ? own_label : fmt::format("[{}] ", name_ranks(m_noun, folded.tasks));
        add_line(state, folded.text);
        state.label = own_label;
    }
}

void console::add_line(stream_state& state, std::string_view line)
{
    if (m_throttle && (state.flooding || !spend_on(state, line)))
    {
        hold_line(state, line);
        return;
    }
    batch(kind_of(state.stream)).append(state.label).append(line).push_back('\n');
    m_pending_bytes += state.label.size() + line.size();
}

bool console::spend_on(stream_state& state, std::string_view line)
{
    const auto cost = wire_size(line) + static_cast<double>(state.label.size());
    const bool is_start = state.spent + cost <= start_of_stream;
    auto& budget = is_start && !m_text_budget.has_tokens() ? m_start_budget : m_text_budget;
    if (!budget.has_tokens())
    {
        return false;
    }
    budget.spend(cost);
    state.spent += cost;
    return true;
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
        state.tail.insert(0, valid_utf8(fmt::format("{}… {} only in {} (throttle=off shows all) …\n", state.label,
                                                    counted(hidden, "line"),
                                                    log_path(m_log_folder, state.task, state.stream).string())));
    }
    m_text_budget.spend(wire_size(state.tail));
    batch(kind_of(state.stream)) += std::exchange(state.tail, "");
}

void console::tick(time_point now)
{
    show_errors(now);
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
    if (m_tabs)
    {
        m_tabs->clear(task);
        return;
    }
    flush_errors();
    // The task's unsent displays are dropped, and refunding them keeps a fast animation's last frame.
    const auto unsent = std::erase_if(m_output, [&](const cell_output& output)
                                      { return output.task == task && output.what == cell_output::kind::display; });
    m_display_budget.spend(-static_cast<double>(unsent));
    std::erase_if(m_output, [&](const cell_output& output)
                  { return output.task == task && output.what == cell_output::kind::clear; });
    m_output.push_back({.what = cell_output::kind::clear, .text = label(task), .detail = "", .task = task});
}

void console::notice(const std::string& text)
{
    flush_errors();
    batch(cell_output::kind::err) += valid_utf8("[distributed] " + text + '\n');
}

void console::flush(int task, time_point now)
{
    const auto first = m_streams.lower_bound({task, 0, 0});
    auto last = first;
    for (; last != m_streams.end() && last->second.task == task; ++last)
    {
        auto& state = last->second;
        state.lines.finish([&](std::string_view line) { take_line(state, line, now); });
        if (state.flooding)
        {
            flush_errors();
        }
        end_flood(state);
    }
    m_streams.erase(first, last);
}

void console::flush_all(time_point now)
{
    // Showing the errors can bring back the state of a stream that has ended.
    for (int pass = 0; pass < 2; ++pass)
    {
        while (!m_streams.empty())
        {
            flush(m_streams.begin()->second.task, now);
        }
        flush_errors();
    }
}

void console::finish(time_point now)
{
    flush_all(now);
    for (const auto& repeated : m_errors.take_repeats())
    {
        batch(cell_output::kind::err) += fmt::format("[{}] {}\n", name_ranks(m_noun, repeated.tasks), repeated.text);
    }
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
            lines.push_back(fmt::format("{}  ({} held back)",
                                        shorten(without_escapes(tail.substr(tail.rfind('\n') + 1), false), 400),
                                        counted(state.lines_held, "line")));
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
