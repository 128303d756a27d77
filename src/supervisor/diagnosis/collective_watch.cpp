#include "supervisor/diagnosis/collective_watch.hpp"

#include <algorithm>

namespace xdist
{
void collective_watch::record(int rank, const from_rank::position& report, time_point now)
{
    auto& known = m_positions[rank];
    // A rank that has finished may abort its process groups afterwards, and then knows no more of their calls.
    if (known.is_final)
    {
        return;
    }
    if (report.collective != known.collective)
    {
        known.collective = report.collective;
        known.since = now;
        known.announced = false;
    }
    known.frames = parse_stack(report.stack);
    known.recent = report.recent;
    known.begun = report.begun;
    known.is_final = report.is_final;
    known.reported_at = report.now;
    // The report that came quickest tells best how the two clocks differ.
    const auto received_at = std::chrono::duration_cast<std::chrono::microseconds>(now.time_since_epoch()).count();
    known.to_our_clock = std::min(known.to_our_clock, received_at - report.now);
}

std::optional<std::string> collective_watch::check(const std::vector<task>& tasks, const cell_sources& sources,
                                                   time_point now)
{
    const auto mismatch = describe_mismatch(m_positions, tasks.size(), sources, now);
    if (mismatch.empty())
    {
        m_last_mismatch.clear();
        return describe_long_wait(tasks, sources, now);
    }
    return std::exchange(m_last_mismatch, mismatch).empty() ? std::optional(mismatch) : std::nullopt;
}

std::map<int, std::string> collective_watch::take_lone_waiters(const std::vector<task>& tasks)
{
    std::map<int, std::string> reasons;
    for (const auto& one : tasks)
    {
        auto reason = one.is_in_cell() ? describe_lone_wait(m_positions, one.index, tasks) : "";
        if (!reason.empty() && m_lone_waiters.insert(one.index).second)
        {
            reasons[one.index] = std::move(reason);
        }
    }
    return reasons;
}

std::optional<std::string> collective_watch::describe_long_wait(const std::vector<task>& tasks,
                                                                const cell_sources& sources, time_point now)
{
    const auto is_stalled = [&](const task& one)
    {
        const auto& known = m_positions[one.index];
        return one.is_active() && !known.collective.empty() && !known.announced && now - known.since >= patience;
    };
    if (std::ranges::none_of(tasks, is_stalled))
    {
        return std::nullopt;
    }

    std::map<std::string, std::vector<int>> by_place;
    std::vector<int> waiting;
    for (const auto& one : tasks)
    {
        const auto& known = m_positions[one.index];
        std::string place = one.selected ? "finished" : "not running this cell";
        if (one.is_active())
        {
            place = known.frames.empty() ? "busy in native code" : describe_place(known.frames, sources);
        }
        if (one.is_active() && !known.collective.empty())
        {
            waiting.push_back(one.index);
        }
        by_place[place].push_back(one.index);
    }
    if (by_place.size() == 1)
    {
        return std::nullopt;
    }

    auto text =
        fmt::format("{}{} waited in a collective for {} s. Nothing is being stopped; interrupt if this is a hang.",
                    name_ranks("rank", waiting), waiting.size() == 1 ? " has" : " have", patience / 1s);
    for (const auto& [place, ranks] : by_place)
    {
        text += fmt::format("\n  {}: {}", name_ranks("rank", ranks), place);
    }
    for (const int rank : waiting)
    {
        m_positions[rank].announced = true;
    }
    return text;
}
} // namespace xdist
