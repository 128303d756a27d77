#include "catalogue/catalogue.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "limits.hpp"

namespace xdist
{
namespace
{
bool lists(const strings& names, const std::string& name)
{
    return std::ranges::find(names, name) != names.end();
}

/// The ranks that trained together: an attempt, or one trial of it.
using team = std::pair<int, int>;

team team_of(const entry& saved)
{
    return {saved.attempt, saved.is_of_trial ? saved.task : -1};
}

int rank_of(const entry& saved)
{
    return saved.is_of_trial ? saved.member : saved.task;
}

std::tuple<int, int, int> writer_of(const entry& saved)
{
    return {saved.attempt, saved.task, saved.member};
}

std::map<team, std::vector<std::size_t>> by_team(const entries& run)
{
    std::map<team, std::vector<std::size_t>> teams;
    for (std::size_t position = 0; position < run.size(); ++position)
    {
        teams[team_of(run[position])].push_back(position);
    }
    return teams;
}

/// Whether the rank did no more work on the values after this entry.
bool is_final(const entry& saved)
{
    return saved.what == entry::kind::results || saved.what == entry::kind::cut_short ||
           saved.what == entry::kind::unpulled;
}

bool has_changed(const entry& saved, const std::string& name)
{
    return lists(saved.trained, name) || lists(saved.changed, name);
}

bool have_same_weights(const entry& first, const entry& second, const std::string& name)
{
    if (first.step == second.step && first.digests.contains(name) && second.digests.contains(name))
    {
        return first.digests.at(name) == second.digests.at(name);
    }
    const auto digest = first.step == second.step ? &entry::weights : &entry::first_weights;
    return (first.*digest).empty() || (second.*digest).empty() || first.*digest == second.*digest;
}

/// Whether two ranks of a team trained different weights under the name.
bool are_parts(const entry& first, const entry& second, const std::string& name)
{
    const bool are_of_one_moment = first.step == second.step || (is_final(first) && is_final(second));
    return rank_of(first) != rank_of(second) && are_of_one_moment && has_changed(first, name) &&
           has_changed(second, name) && !lists(first.gathered, name) && !have_same_weights(first, second, name);
}

/// Gives a sharded choice each other rank's nearest entry. Returns false if some rank has none.
bool add_peers(choice& way, const entries& run, const std::vector<std::size_t>& teammates)
{
    const auto& main = run[way.main];
    const auto distance = [&](std::size_t position)
    {
        const auto& peer = run[position];
        return std::tuple(peer.is_mid_step, std::abs(peer.step - main.step), peer.round != main.round,
                          (peer.what == entry::kind::results) != (main.what == entry::kind::results),
                          peer.what != main.what, peer.where);
    };
    std::map<int, std::size_t> nearest;
    for (const auto position : teammates)
    {
        const auto& peer = run[position];
        const bool can_join = peer.step == main.step || (is_final(peer) && is_final(main));
        if (peer.is_sharded && rank_of(peer) != rank_of(main) && can_join)
        {
            auto& best = nearest.try_emplace(rank_of(peer), position).first->second;
            best = distance(position) < distance(best) ? position : best;
        }
    }
    for (const auto position : std::views::values(nearest))
    {
        way.peers.push_back(position);
        way.is_whole = way.is_whole && run[position].step == main.step && !run[position].is_mid_step;
    }
    return std::cmp_greater_equal(nearest.size() + 1, main.ranks);
}

std::vector<int> ranks_with_other_parts(const entry& main, const std::string& name, const entries& run,
                                        const std::vector<std::size_t>& teammates)
{
    std::set<int> ranks;
    for (const auto position : teammates)
    {
        if (are_parts(main, run[position], name))
        {
            ranks.insert(rank_of(run[position]));
        }
    }
    return {ranks.begin(), ranks.end()};
}

/// Whether a notebook that has bound the name from `later` lacks nothing that `earlier` holds under it.
bool stands_for(const entry& later, const entry& earlier, const std::string& name)
{
    const bool is_same_rank = later.task == earlier.task && later.member == earlier.member;
    if (!lists(later.bound, name) || (lists(earlier.gathered, name) && later.task != earlier.task) ||
        (later.what == entry::kind::replaced) != (earlier.what == entry::kind::replaced))
    {
        return false;
    }
    if (later.attempt != earlier.attempt)
    {
        const bool is_much_shorter = earlier.milliseconds > std::max<std::int64_t>(2 * later.milliseconds, 1000);
        return later.what == entry::kind::results || (later.attempt > earlier.attempt && !is_much_shorter);
    }
    const bool is_same_training = !lists(earlier.trained, name) || have_same_weights(later, earlier, name) ||
                                  (is_same_rank && earlier.what == entry::kind::autosave);
    return later.step >= earlier.step && is_same_training;
}

/// The ids of each rank's latest resume points, and of all that lead up to those. One point stands by for a damaged
/// one, and one more for a peer that has not finished writing the latest.
std::set<std::string> points_to_keep(const entries& run)
{
    std::map<std::pair<int, int>, std::vector<const entry*>> by_rank;
    for (const auto& saved : run | std::views::filter(is_of_resuming))
    {
        by_rank[{saved.task, saved.member}].push_back(&saved);
    }
    std::set<std::string> ids;
    for (auto& points : std::views::values(by_rank))
    {
        std::ranges::sort(points, std::greater(), [](const entry* one) { return std::pair(one->step, one->at); });
        for (const auto* point : points | std::views::take(points.front()->ranks > 1 ? 3 : 2))
        {
            ids.insert(point->id);
            ids.insert(point->needs.begin(), point->needs.end());
        }
    }
    return ids;
}

/// Whether some rank has resume points, and has not finished.
bool awaits_resuming(const entries& run)
{
    std::map<std::pair<int, int>, bool> has_finished;
    for (const auto& saved : run | std::views::filter(is_of_resuming))
    {
        has_finished[{saved.task, saved.member}] |= saved.what == entry::kind::finished;
    }
    return !std::ranges::all_of(std::views::values(has_finished), std::identity());
}
} // namespace

entries without_duplicates(entries run)
{
    std::ranges::stable_sort(run, {}, &entry::where);
    std::set<std::string> seen;
    std::erase_if(run, [&](const entry& saved) { return !seen.insert(saved.id).second; });
    return run;
}

std::vector<choice> best_for(const entries& run, const std::string& name)
{
    std::vector<choice> ways;
    std::set<int> finished;
    std::set<int> trained;
    std::set<std::tuple<int, int, int>> changers;
    for (const auto& teammates : std::views::values(by_team(run)))
    {
        for (const auto position : teammates)
        {
            const auto& saved = run[position];
            choice way{.main = position, .peers = {}, .is_whole = !saved.is_mid_step, .other_parts = {}};
            if (!lists(saved.names, name) && !lists(saved.small_names, name))
            {
                continue;
            }
            if (saved.is_sharded && !add_peers(way, run, teammates))
            {
                if (!lists(saved.unsharded, name))
                {
                    continue;
                }
                way.is_whole = false;
                way.peers.clear();
            }
            way.other_parts = ranks_with_other_parts(saved, name, run, teammates);
            ways.push_back(std::move(way));
            if (saved.what == entry::kind::results && !lists(saved.gathered, name))
            {
                finished.insert(saved.attempt);
            }
            if (lists(saved.trained, name))
            {
                trained.insert(saved.attempt);
            }
            if (has_changed(saved, name))
            {
                changers.insert(writer_of(saved));
            }
        }
    }
    const auto merit = [&](const choice& way)
    {
        const auto& saved = run[way.main];
        return std::tuple(finished.contains(saved.attempt), trained.contains(saved.attempt), saved.attempt,
                          changers.contains(writer_of(saved)), way.is_whole, saved.step, is_final(saved), saved.round,
                          -saved.task, -saved.member, saved.at);
    };
    std::ranges::stable_sort(ways, std::greater(), merit);
    return ways;
}

int longest_attempt(const entries& run)
{
    const auto merit = [](const entry& saved)
    { return std::tuple(saved.what == entry::kind::results, !saved.trained.empty(), saved.milliseconds); };
    return std::ranges::max(run, {}, merit).attempt;
}

std::vector<bool> to_keep(const entries& run, int attempt, int whole_round)
{
    entries earlier;
    std::map<std::tuple<int, int, int>, int> latest_whole_round;
    for (const auto& saved : run)
    {
        if (saved.attempt < attempt && saved.damage.empty())
        {
            earlier.push_back(saved);
        }
        if (!saved.is_mid_step && (!saved.is_sharded || (saved.attempt == attempt && saved.round == whole_round)))
        {
            auto& latest = latest_whole_round[writer_of(saved)];
            latest = std::max(latest, saved.round);
        }
    }
    const int longest = earlier.empty() ? attempt : longest_attempt(earlier);
    const auto points = points_to_keep(run);
    std::vector<bool> kept;
    for (const auto& saved : run)
    {
        const bool is_replaced = saved.round > 0 && saved.round < latest_whole_round[writer_of(saved)];
        const bool is_of_short_attempt = saved.attempt < attempt - 1 && saved.attempt != longest;
        kept.push_back(!saved.damage.empty() || saved.what == entry::kind::batches ||
                       (is_of_resuming(saved) ? points.contains(saved.id) : !(is_replaced || is_of_short_attempt)));
    }
    return kept;
}

worth worth_of(const entries& run)
{
    // A sweep has thousands of entries, and only those of one trial can stand for each other.
    std::map<int, std::vector<const entry*>> trials;
    for (const auto& saved : run)
    {
        trials[team_of(saved).second].push_back(&saved);
    }
    if (awaits_resuming(run))
    {
        return worth::irreplaceable;
    }
    const bool has_finished = std::ranges::any_of(run, is_of_resuming);
    auto value = has_finished ? worth::finished_work : worth::bound;
    for (const auto& saved : run)
    {
        if (!saved.damage.empty() || (saved.what == entry::kind::batches && !has_finished))
        {
            return worth::irreplaceable;
        }
        const auto& others = trials[team_of(saved).second];
        for (const auto& name : saved.names)
        {
            if (saved.is_outdated ||
                std::ranges::any_of(others, [&](const entry* other) { return stands_for(*other, saved, name); }))
            {
                continue;
            }
            const auto is_other_part = [&](const entry* other)
            { return other->attempt == saved.attempt && are_parts(saved, *other, name); };
            if (lists(saved.asked, name) || std::ranges::any_of(others, is_other_part))
            {
                return worth::irreplaceable;
            }
            value = std::max(value, worth::only_copy);
        }
    }
    return value;
}

std::vector<eviction> to_evict(std::span<const run_in_store> runs, std::uintmax_t budget)
{
    // Small runs are not worth deleting for their size, and must not push out a large one.
    const auto is_large = [&](std::size_t run) { return runs[run].size > budget / limits::spare_runs; };
    std::vector<std::size_t> bound;
    std::vector<std::size_t> only_copies;
    std::uintmax_t total = 0;
    for (std::size_t run = 0; run < runs.size(); ++run)
    {
        if (runs[run].value == worth::bound)
        {
            bound.push_back(run);
        }
        else if (runs[run].value != worth::irreplaceable && is_large(run))
        {
            only_copies.push_back(run);
        }
        total += runs[run].value != worth::irreplaceable && is_large(run) ? runs[run].size : 0;
    }
    const auto newest_bound = std::ranges::find_if(bound, is_large);
    const bool keeps_newest_bound = newest_bound != bound.end() && only_copies.size() < 2 &&
                                    (only_copies.empty() || *newest_bound < only_copies.front());
    std::vector<eviction> evicted;
    std::vector<eviction> small_bound;
    for (auto place = bound.size(); place-- > 0;)
    {
        const auto run = bound[place];
        const bool is_spared = keeps_newest_bound && run == *newest_bound;
        const bool is_too_much = total > budget && is_large(run) && !is_spared;
        if (is_too_much || place >= limits::spare_runs)
        {
            evicted.push_back({.run = run, .is_whole = true});
            total -= is_large(run) ? runs[run].size : 0;
        }
        else
        {
            small_bound.push_back({.run = run, .is_whole = false});
        }
    }
    std::ranges::stable_partition(only_copies | std::views::drop(1),
                                  [&](std::size_t run) { return runs[run].value == worth::finished_work; });
    for (; total > budget && only_copies.size() > 1; only_copies.pop_back())
    {
        std::ranges::move(std::exchange(small_bound, {}), std::back_inserter(evicted));
        evicted.push_back({.run = only_copies.back(), .is_whole = false});
        total -= runs[only_copies.back()].size;
    }
    return evicted;
}
} // namespace xdist
