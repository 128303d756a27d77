#include "supervisor/diagnosis/mismatches.hpp"

#include <algorithm>

namespace xdist
{
namespace
{
using calls_by_rank = std::map<int, std::string>;
constexpr auto long_enough = 3s;

/// The rank's oldest collective that has long been unfinished.
const from_rank::recorded_collective* stuck_call(const rank_position& at)
{
    const auto found = std::ranges::find(at.recent, false, &from_rank::recorded_collective::is_done);
    const bool is_stuck =
        found != at.recent.end() && std::chrono::microseconds(at.reported_at - found->began_at) >= long_enough;
    return is_stuck ? &*found : nullptr;
}

/// Whether the rank is certainly a member of the call's group, and has not come that far.
bool has_not_begun(const rank_position& at, const from_rank::recorded_collective& call)
{
    const auto found = at.begun.find(call.group);
    return found != at.begun.end() && found->second < call.number;
}

/// Ranks that have made different calls at the same place in one group's sequence.
calls_by_rank differing_calls(const rank_positions& positions)
{
    std::map<std::pair<std::string, std::int64_t>, calls_by_rank> by_place;
    for (const auto& [rank, at] : positions)
    {
        if (const auto* stuck = stuck_call(at))
        {
            by_place[{stuck->group, stuck->number}][rank] = stuck->call;
        }
    }
    for (const auto& [place, calls] : by_place)
    {
        if (std::ranges::any_of(calls, [&](const auto& entry) { return entry.second != calls.begin()->second; }))
        {
            return calls;
        }
    }
    return {};
}

/// For ranks that all wait: their calls, if each call lacks a member of its group, who waits in another group.
calls_by_rank calls_in_different_groups(const rank_positions& positions)
{
    calls_by_rank calls;
    for (const auto& [rank, at] : positions)
    {
        const auto* stuck = stuck_call(at);
        const auto lacks_it = [&](const auto& peer) { return has_not_begun(peer.second, *stuck); };
        if (stuck == nullptr || std::ranges::none_of(positions, lacks_it))
        {
            return {};
        }
        calls[rank] = fmt::format("{} in process group {}", stuck->call, split(stuck->group, ' ').front());
    }
    return calls;
}

/// For ranks that all wait and have no flight recorder entries: the functions that they wait in, if those differ.
calls_by_rank differing_functions(const rank_positions& positions)
{
    static const std::set<std::string> collectives{"all_reduce", "broadcast", "barrier",   "reduce",
                                                   "gather",     "scatter",   "all_gather"};
    calls_by_rank calls;
    std::set<std::string> kinds;
    for (const auto& [rank, at] : positions)
    {
        if (!at.recent.empty() || at.frames.empty() || !collectives.contains(at.frames.front().function))
        {
            return {};
        }
        kinds.insert(calls[rank] = at.frames.front().function);
    }
    return kinds.size() > 1 ? calls : calls_by_rank();
}
} // namespace

std::string describe_lone_wait(const rank_positions& positions, int rank, const std::vector<task>& tasks)
{
    const auto* stuck = positions.contains(rank) ? stuck_call(positions.at(rank)) : nullptr;
    if (stuck == nullptr)
    {
        return "";
    }
    std::vector<int> finished;
    for (const auto& [peer, at] : positions)
    {
        const bool is_done = tasks.at(static_cast<std::size_t>(peer)).state == task::phase::done;
        if (at.is_final && is_done && has_not_begun(at, *stuck))
        {
            finished.push_back(peer);
        }
    }
    return finished.empty() ? ""
                            : fmt::format("it waited in {}, which {} finished the cell without calling. Every rank has "
                                          "to make that call, so do not put it under `if rank == {}`",
                                          stuck->call, name_ranks("rank", finished), rank);
}

std::string describe_mismatch(const rank_positions& positions, std::size_t ranks, const cell_sources& sources,
                              time_point now)
{
    const auto waits = [&](const auto& entry)
    { return !entry.second.collective.empty() && now - entry.second.since >= long_enough; };
    auto calls = differing_calls(positions);
    const bool all_wait = positions.size() == ranks && std::ranges::all_of(positions, waits);
    if (calls.empty() && all_wait)
    {
        calls = calls_in_different_groups(positions);
    }
    const bool is_certain = !calls.empty();
    if (calls.empty() && all_wait)
    {
        calls = differing_functions(positions);
    }
    std::map<std::string, std::vector<int>> by_words;
    for (const auto& [rank, call] : calls)
    {
        by_words[fmt::format("{}, at {}", call, describe_place(positions.at(rank).frames, sources))].push_back(rank);
    }
    std::map<std::vector<int>, std::string> in_order;
    for (const auto& [words, sharing] : by_words)
    {
        in_order[sharing] = words;
    }
    auto text = fmt::format("the ranks wait in different collectives{}. Interrupt the cell to end that.",
                            is_certain ? ", and will never meet" : "");
    for (const auto& [sharing, words] : in_order)
    {
        text += fmt::format("\n  {}: {}", name_ranks("rank", sharing), words);
    }
    return calls.empty() ? "" : text;
}
} // namespace xdist
