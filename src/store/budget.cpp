#include "store/budget.hpp"

#include "errors.hpp"
#include "limits.hpp"
#include "store/saves.hpp"

namespace xdist
{
namespace
{
struct surveyed_run
{
    std::string name;
    fs::file_time_type changed_at = fs::file_time_type::min();
    run_in_store standing{.value = worth::irreplaceable, .size = 0};
};

/// The store's runs, the newest first, and the bytes that they could take together.
struct store_survey
{
    std::vector<surveyed_run> runs;
    std::uintmax_t room = 0;
    std::uintmax_t budget = 0;
};

void measure_run(const stored_job& run, surveyed_run& found)
{
    for (const auto& file : fs::recursive_directory_iterator(run.folder()))
    {
        std::error_code gone;
        const auto size = file.is_regular_file(gone) ? file.file_size(gone) : 0;
        found.standing.size += gone ? 0 : size;
        found.changed_at = std::max(found.changed_at, file.last_write_time(gone));
    }
}

void judge_run(const stored_job& run, surveyed_run& found)
{
    // A run in a newer format throws here, and is left alone.
    run.facts();
    const save_folder saves(run);
    // A run on other machines that has no ending may be the only way to its saves there.
    const bool is_unfinished = run.has_supervisor() || (!run.has_outcome() && !run.words_in("nodes").empty());
    if (!is_unfinished && !saves.is_being_written())
    {
        found.standing.value = worth_of(saves.list());
    }
}

store_survey survey_store(const job_store& store, const std::string& own_run = "")
{
    store_survey survey;
    std::uintmax_t total = 0;
    std::uintmax_t irreplaceable = 0;
    for (const auto& name : store.names())
    {
        auto& found = survey.runs.emplace_back(surveyed_run{.name = name});
        ignoring_errors(
            [&]
            {
                const auto run = store.open(name);
                measure_run(run, found);
                judge_run(run, found);
            });
        total += found.standing.size;
        irreplaceable += found.standing.value == worth::irreplaceable && name != own_run ? found.standing.size : 0;
    }
    std::ranges::sort(survey.runs, std::greater(), &surveyed_run::changed_at);
    const auto space = store.space();
    survey.room = (space.available + total) / 2;
    survey.budget = std::min({std::uintmax_t{limits::spare_runs_size}, space.capacity / 4, survey.room});
    if (const auto limit = store.limit())
    {
        survey.room = std::min(*limit + irreplaceable, space.available + total);
        survey.budget = *limit;
    }
    return survey;
}

/// Irreplaceable runs take from the store's room, and not from the budget.
std::vector<eviction> plan_evictions(const store_survey& survey)
{
    std::vector<run_in_store> standings;
    auto left = survey.room;
    for (const auto& run : survey.runs)
    {
        standings.push_back(run.standing);
        left -= run.standing.value == worth::irreplaceable ? std::min(left, run.standing.size) : 0;
    }
    // A store that is full of what was asked for must not lose the output of every small run.
    return to_evict(standings, std::max(std::min(survey.budget, left), std::uintmax_t{limits::mib}));
}

void evict(const job_store& store, const surveyed_run& found, bool is_whole)
{
    // Another kernel may be deleting the same run.
    ignoring_errors(
        [&]
        {
            const auto run = store.open(found.name);
            const save_folder saves(run);
            // `resume=on` needs a run's list of files to undo what the run wrote.
            const bool goes_whole = is_whole && run.words_in("files").empty();
            goes_whole ? store.remove(found.name) : saves.drop(saves.list());
            if (found.standing.value != worth::bound)
            {
                run.add_word("dropped", "saves");
            }
        });
}

/// What the run keeps beside the coming entry. Its peers' entries of the same step hold the same blobs, or are counted
/// in its size, and an autosave is about to be replaced.
std::uintmax_t size_beside(const stored_job& run, const entry& coming)
{
    const save_folder saves(run);
    auto others = saves.list();
    std::erase_if(others,
                  [&](const entry& saved)
                  {
                      const bool is_of_its_team =
                          saved.attempt == coming.attempt && (!coming.is_of_trial || saved.task == coming.task);
                      return is_of_its_team && (saved.what != entry::kind::released || saved.step >= coming.step);
                  });
    return saves.size_of(others);
}
} // namespace

std::uintmax_t size_on_disk(const stored_job& run)
{
    surveyed_run found;
    // A running job's files come and go.
    ignoring_errors([&] { measure_run(run, found); });
    return found.standing.size;
}

std::uintmax_t budget_of(const job_store& store)
{
    const auto free = store.space().available;
    return std::min(store.limit().value_or(std::min<std::uintmax_t>(limits::spare_runs_size, free / 2)), free);
}

void keep_within_budget(const job_store& store) noexcept
{
    ignoring_errors(
        [&]
        {
            const auto survey = survey_store(store);
            for (const auto& [run, is_whole] : plan_evictions(survey))
            {
                evict(store, survey.runs[run], is_whole);
            }
        });
}

void make_room(const job_store& store, const stored_job& run, const entry& coming, std::uintmax_t size)
{
    // Looking through the store takes longer than writing this much, which no disk is short of.
    if (size < limits::mib)
    {
        return;
    }
    auto survey = survey_store(store, run.name());
    std::erase_if(survey.runs, [&](const surveyed_run& other) { return other.name == run.name(); });
    const run_in_store own{.value = worth::only_copy, .size = size + size_beside(run, coming)};
    survey.runs.insert(survey.runs.begin(), {.name = run.name(), .changed_at = {}, .standing = own});
    // Only what has to go for this entry goes before the entry is safe. The budget is seen to afterwards.
    survey.budget = survey.room;
    const auto evictions = plan_evictions(survey);
    std::uintmax_t total = 0;
    for (const auto& other : survey.runs)
    {
        total += other.standing.size;
    }
    for (const auto& evicted : evictions)
    {
        total -= survey.runs[evicted.run].standing.size;
    }
    // A cell may release any number of models, and goes on to the values that were asked for.
    const bool is_unasked = (coming.asked.empty() && !is_of_resuming(coming)) || coming.what == entry::kind::released;
    if (is_unasked && total > survey.room)
    {
        throw usage_error(fmt::format(
            "with this save of {}, {} would take over {}; pull= or another store= gets it saved", format_bytes(size),
            store.folder().string(), store.limit() ? "its store_limit=" : "half of the free space"));
    }
    for (const auto& [position, is_whole] : evictions)
    {
        // An entry that was asked for may pass the room, so no only copy has to go while it fits on the disk.
        const bool is_needed = is_unasked || size > store.space().available;
        if (is_needed || survey.runs[position].standing.value == worth::bound)
        {
            evict(store, survey.runs[position], is_whole);
        }
    }
}
} // namespace xdist
