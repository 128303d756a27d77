#include "supervisor/diagnosis/stragglers.hpp"

#include <algorithm>

namespace xdist
{
namespace
{
constexpr int steady_rounds = 3;
constexpr std::int64_t least_delay = 10'000;
/// When each rank began one collective, in microseconds.
using arrivals = std::map<int, std::int64_t>;

std::int64_t middle_of(const arrivals& call)
{
    std::vector<std::int64_t> times;
    std::ranges::transform(call, std::back_inserter(times), [](const auto& entry) { return entry.second; });
    std::ranges::sort(times);
    return times[(times.size() - 1) / 2];
}

/// The rank that often comes well after the median rank, and by how much. The rank is -1 if there is none.
std::pair<int, std::int64_t> find_latecomer(const std::vector<arrivals>& calls)
{
    std::map<int, std::vector<std::int64_t>> delays;
    std::int64_t longest_gap = 0;
    std::optional<std::int64_t> before;
    for (const auto& call : calls)
    {
        const auto middle = middle_of(call);
        for (const auto& [rank, time] : call)
        {
            delays[rank].push_back(time - middle);
        }
        longest_gap = std::max(longest_gap, middle - before.value_or(middle));
        before = middle;
    }
    std::pair<int, std::int64_t> latest{-1, std::max(least_delay, longest_gap / 6)};
    for (auto& [rank, its] : delays)
    {
        // A step has several collectives, and the first one absorbs the delay, so only some of them show a late rank.
        std::ranges::sort(its, std::greater());
        const auto delay = its[(its.size() + 1) / 4];
        latest = delay > latest.second ? std::pair(rank, delay) : latest;
    }
    return latest;
}
} // namespace

std::optional<std::string> straggler_watch::update(const rank_positions& positions, std::size_t ranks)
{
    std::map<std::pair<std::string, std::int64_t>, arrivals> by_call;
    for (const auto& [rank, at] : positions)
    {
        for (const auto& one : at.recent)
        {
            // Ranks in different groups, such as a pipeline's stages, have different work. Of queued calls, the rank
            // that waits for its GPU, as in `.item()`, would seem to be the slow one.
            if (!one.is_queued && std::cmp_equal(one.members, ranks) && one.number > m_seen[one.group])
            {
                by_call[{one.group, one.number}].emplace(rank, one.began_at + at.to_our_clock);
            }
        }
    }
    std::erase_if(by_call, [&](const auto& entry) { return entry.second.size() != ranks; });
    // With long steps, the calls of several rounds are judged together.
    if (by_call.size() < 3)
    {
        return std::nullopt;
    }
    std::vector<arrivals> calls;
    for (const auto& [call, times] : by_call)
    {
        m_seen[call.first] = call.second;
        calls.push_back(times);
    }
    const auto [rank, delay] = find_latecomer(calls);
    const bool is_again = rank >= 0 && std::exchange(m_suspect, rank) == rank;
    m_rounds_late = is_again ? m_rounds_late + 1 : static_cast<int>(rank >= 0);
    m_rounds_on_time = m_rounds_late >= steady_rounds ? 0 : m_rounds_on_time + 1;
    auto words = m_rounds_on_time >= steady_rounds ? "" : m_said;
    if (m_rounds_late >= steady_rounds)
    {
        words = fmt::format("rank {} is slower than the others, who wait about {} ms for it in a collective", rank,
                            delay / 1000);
    }
    return words == std::exchange(m_said, words) ? std::nullopt : std::optional(words);
}
} // namespace xdist
