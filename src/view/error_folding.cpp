#include "view/error_folding.hpp"

#include "output/line_kinds.hpp"
#include "text/utf8.hpp"
#include <algorithm>
#include <ranges>
#include <utility>

namespace xdist
{
namespace
{
constexpr auto longest_wait = 1s;
constexpr std::size_t most_waiting = 200;
constexpr std::size_t most_warnings = 1000;
constexpr std::size_t longest_warning = 4096;
} // namespace

void error_folding::add(int task, std::string_view text, time_point now)
{
    auto key = without_rank_and_time(text);
    if (is_repeat(task, text, key))
    {
        return;
    }
    const auto has_task = [&](const waiting_line& one)
    { return std::ranges::find(one.shown.tasks, task) != one.shown.tasks.end(); };
    const auto after_its_last = std::ranges::find_if(std::views::reverse(m_waiting), has_task).base();
    if (const auto same = std::ranges::find(after_its_last, m_waiting.end(), key, &waiting_line::key);
        same != m_waiting.end())
    {
        same->shown.tasks.push_back(task);
        return;
    }
    m_waiting.push_back(
        {.shown = {.text = std::string(text), .tasks = {task}}, .key = std::move(key), .due = now + longest_wait});
}

bool error_folding::is_repeat(int task, std::string_view text, const std::string& key)
{
    if (m_after_repeat.erase(task) > 0 && text.starts_with("  "))
    {
        return true;
    }
    if (!is_warning(text) || text.size() > longest_warning ||
        (m_warnings.size() == most_warnings && !m_warnings.contains(key)))
    {
        return false;
    }
    auto& known =
        m_warnings.try_emplace(key, warning{.text = std::string(text), .writers = {}, .repeats = {}}).first->second;
    if (known.writers.insert(task).second && known.is_waiting)
    {
        return false;
    }
    ++known.repeats[task];
    if (contains(text, "Warning: "))
    {
        m_after_repeat.insert(task);
    }
    return true;
}

bool error_folding::is_due(const waiting_line& one, time_point now) const
{
    return one.shown.tasks.size() >= m_writers || m_waiting.size() > most_waiting || now >= one.due;
}

std::vector<error_folding::line> error_folding::take_due(time_point now)
{
    std::vector<line> due;
    for (; !m_waiting.empty() && is_due(m_waiting.front(), now); m_waiting.pop_front())
    {
        if (const auto known = m_warnings.find(m_waiting.front().key); known != m_warnings.end())
        {
            known->second.is_waiting = false;
        }
        due.push_back(std::move(m_waiting.front().shown));
    }
    return due;
}

std::vector<error_folding::line> error_folding::take_repeats()
{
    std::vector<line> lines;
    for (auto& [key, known] : m_warnings)
    {
        line summary;
        std::size_t count = 0;
        for (const auto& [task, repeats] : std::exchange(known.repeats, {}))
        {
            summary.tasks.push_back(task);
            count += repeats;
        }
        if (count > 0)
        {
            summary.text = fmt::format("({}) {}", counted(count, "more time"), shorten(known.text, 200));
            lines.push_back(std::move(summary));
        }
    }
    return lines;
}
} // namespace xdist
