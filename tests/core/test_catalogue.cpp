#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <set>

#include "catalogue/catalogue.hpp"

namespace
{
namespace catalogue_tests
{
using namespace xdist;
using kind = entry::kind;

struct dice
{
    std::mt19937 source;
    int below(int limit) { return std::uniform_int_distribution(0, limit - 1)(source); }
};

entry saved_by(int rank, std::int64_t step, kind what)
{
    entry saved;
    saved.id = fmt::format("{}.{}.{}", rank, step, static_cast<int>(what));
    saved.what = what;
    saved.task = rank;
    saved.step = step;
    saved.names = saved.trained = {"model"};
    return saved;
}

/// One attempt's autosaves and last saves, of which chance has lost some.
entries random_attempt(dice& chance, bool is_sharded)
{
    entries run;
    const int ranks = 1 + chance.below(4);
    const int rounds = chance.below(4);
    for (int rank = 0; rank < ranks; ++rank)
    {
        for (int round = 1; round <= rounds + 1; ++round)
        {
            const bool is_last = round > rounds;
            auto saved = saved_by(rank, (10 * round) + (is_last ? chance.below(2) : 0),
                                  is_last ? kind::cut_short : kind::autosave);
            saved.round = is_last ? 0 : round;
            saved.ranks = ranks;
            saved.is_sharded = is_sharded;
            saved.is_mid_step = is_last && chance.below(5) == 0;
            if (chance.below(5) > 0)
            {
                run.push_back(saved);
            }
        }
    }
    std::ranges::shuffle(run, chance.source);
    return run;
}

/// The latest step of which the run has all that a model needs, or -1.
std::int64_t latest_whole_step(const entries& run)
{
    std::map<std::int64_t, std::set<int>> ranks_at;
    std::int64_t latest = -1;
    for (const auto& saved : run)
    {
        if (!saved.is_mid_step)
        {
            ranks_at[saved.step].insert(saved.task);
            const bool is_whole = !saved.is_sharded || std::cmp_equal(ranks_at[saved.step].size(), saved.ranks);
            latest = is_whole ? std::max(latest, saved.step) : latest;
        }
    }
    return latest;
}

TEST_CASE("the best entry is of the latest whole step, and no choice lacks a rank's shard")
{
    dice chance{std::mt19937(1)};
    for (int round = 0; round < 5000; ++round)
    {
        const auto run = random_attempt(chance, round % 2 == 0);
        const auto ways = best_for(run, "model");
        const auto latest = latest_whole_step(run);
        REQUIRE((!ways.empty() && ways[0].is_whole) == (latest >= 0));
        REQUIRE((latest < 0 || run[ways[0].main].step == latest));
        for (const auto& way : ways)
        {
            const auto& main = run[way.main];
            REQUIRE(std::cmp_equal(way.peers.size() + 1, main.is_sharded ? main.ranks : 1));
        }
    }
}

TEST_CASE("an attempt that trained nothing hides none that did")
{
    auto untrained = saved_by(0, 0, kind::cut_short);
    untrained.attempt = 1;
    untrained.trained.clear();
    CHECK(best_for({untrained, saved_by(1, 5, kind::autosave)}, "model")[0].main == 1);
}

TEST_CASE("a rank that never changed a name hides no rank that did")
{
    auto autosaved = saved_by(0, 5, kind::autosave);
    auto survivor = saved_by(1, 9, kind::cut_short);
    autosaved.small_names = autosaved.changed = survivor.small_names = {"best"};
    CHECK(best_for({survivor, autosaved}, "best")[0].main == 1);
    CHECK(best_for({survivor, autosaved}, "model")[0].main == 0);
}

TEST_CASE("what is kept still has the latest whole step, and of each rank at most the autosaves from it on")
{
    dice chance{std::mt19937(2)};
    for (int round = 0; round < 5000; ++round)
    {
        const auto run = random_attempt(chance, round % 2 == 0);
        entries autosaves;
        std::ranges::copy_if(run, std::back_inserter(autosaves), &entry::round);
        const auto whole_round = static_cast<int>(std::max<std::int64_t>(latest_whole_step(autosaves), 0) / 10);
        const auto keeps = to_keep(run, 0, whole_round);
        entries kept;
        for (std::size_t position = 0; position < run.size(); ++position)
        {
            const auto& saved = run[position];
            REQUIRE_FALSE((keeps[position] && saved.is_sharded && saved.round > 0 && saved.round < whole_round));
            if (keeps[position])
            {
                kept.push_back(saved);
            }
        }
        REQUIRE(latest_whole_step(kept) == latest_whole_step(run));
    }
}

TEST_CASE("of the attempts before the last two, the longest is kept")
{
    entries run;
    for (const int seconds : {1, 9, 2, 1, 1})
    {
        auto& saved = run.emplace_back(saved_by(0, 1, kind::cut_short));
        saved.attempt = static_cast<int>(run.size()) - 1;
        saved.milliseconds = std::int64_t{1000} * seconds;
    }
    CHECK(to_keep(run, 4, 0) == std::vector{false, true, false, true, true});
}

TEST_CASE("the latest resume points stay with all that leads up to them, and are spared until the work is finished")
{
    entries run;
    for (int step = 1; step <= 5; ++step)
    {
        auto& point = run.emplace_back(saved_by(0, step, kind::resume_point));
        point.names = point.trained = {};
        point.needs = step > 1 ? strings{run.front().id} : strings();
    }
    CHECK(to_keep(run, 7, 0) == std::vector{true, false, false, true, true});
    CHECK(worth_of(run) == worth::irreplaceable);
    run.emplace_back(saved_by(0, 5, kind::finished)).names = {};
    CHECK(worth_of(run) == worth::finished_work);
    run.emplace_back(saved_by(1, 5, kind::resume_point)).names = {};
    CHECK(worth_of(run) == worth::irreplaceable);
}

TEST_CASE("a run counts as bound only once each different training in it has been")
{
    dice chance{std::mt19937(3)};
    for (int round = 0; round < 2000; ++round)
    {
        entries run;
        std::set<std::string> unbound;
        std::set<std::string> trainings;
        for (int rank = 0; rank < 3; ++rank)
        {
            auto& saved = run.emplace_back(saved_by(rank, 7, kind::cut_short));
            saved.weights = saved.first_weights = std::to_string(chance.below(2));
            saved.bound = chance.below(2) == 0 ? saved.names : strings();
            trainings.insert(saved.weights);
        }
        std::ranges::copy(trainings, std::inserter(unbound, unbound.end()));
        for (const auto& saved : run)
        {
            unbound.erase(saved.bound.empty() ? "" : saved.weights);
        }
        const auto if_unbound = trainings.size() > 1 ? worth::irreplaceable : worth::only_copy;
        REQUIRE(worth_of(run) == (unbound.empty() ? worth::bound : if_unbound));
    }
}

TEST_CASE("an only copy is never evicted while a bound one stays, nor anything while the rest fits")
{
    dice chance{std::mt19937(4)};
    int evicted_only_copies = 0;
    for (int round = 0; round < 5000; ++round)
    {
        std::vector<run_in_store> runs(static_cast<std::size_t>(chance.below(9)));
        for (auto& run : runs)
        {
            run = {.value = static_cast<worth>(chance.below(4)),
                   .size = static_cast<std::uintmax_t>(chance.below(3) == 0 ? 1 : 1000 * (1 + chance.below(9)))};
        }
        const auto budget = 4000 + static_cast<std::uintmax_t>(chance.below(20'000));
        const auto is_large_only_copy = [](const run_in_store& run)
        { return (run.value == worth::only_copy || run.value == worth::finished_work) && run.size > 1; };
        const auto newest = static_cast<std::size_t>(std::ranges::find_if(runs, is_large_only_copy) - runs.begin());
        for (const auto& [position, is_whole] : to_evict(runs, budget))
        {
            std::uintmax_t spare = 0;
            for (const auto& run : runs)
            {
                spare += run.value == worth::irreplaceable ? 0 : run.size;
            }
            const auto is_bound = [](const run_in_store& run) { return run.value == worth::bound && run.size > 0; };
            const bool is_only_copy = runs[position].value != worth::bound;
            REQUIRE((spare > budget && runs[position].value != worth::irreplaceable && position != newest));
            REQUIRE(!(is_only_copy && (is_whole || std::ranges::any_of(runs, is_bound))));
            const auto is_cheaper = [&](const run_in_store& run)
            { return is_large_only_copy(run) && run.value < runs[position].value; };
            REQUIRE(std::ranges::none_of(runs | std::views::drop(newest + 1), is_cheaper));
            evicted_only_copies += is_only_copy ? 1 : 0;
            runs[position].size = 0;
        }
    }
    CHECK(evicted_only_copies > 100);
}
} // namespace catalogue_tests
} // namespace
