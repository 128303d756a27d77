#include "store/budget.hpp"

#include "errors.hpp"
#include "limits.hpp"
#include "store/saves.hpp"

namespace xdist
{
namespace
{
struct spare_run
{
    std::string name;
    fs::file_time_type changed_at;
    std::uintmax_t size = 0;
    /// Otherwise only its saves can go.
    bool can_go_whole = false;
};

std::optional<spare_run> as_spare(const stored_job& run)
{
    const save_folder folder(run);
    const auto saves = folder.list();
    const bool holds_nothing = saves.empty() && run.parcels().empty();
    const bool can_go_whole = holds_nothing || run.was_collected();
    const auto is_unasked = [](const stored_save& one) { return !one.is_asked && one.damage.empty(); };
    const bool has_only_unasked = !saves.empty() && std::ranges::all_of(saves, is_unasked);
    // A run on other machines that has no ending may be the only way to its saves there.
    const bool is_unfinished = run.has_supervisor() || (!run.has_outcome() && !run.words_in("nodes").empty());
    if (!(can_go_whole || has_only_unasked) || is_unfinished || folder.is_being_written())
    {
        return std::nullopt;
    }
    // A run in a newer format throws here, and is left alone.
    run.facts();
    spare_run spare{.name = run.name(),
                    .changed_at = {fs::file_time_type::min()},
                    .size = folder.size(),
                    .can_go_whole = can_go_whole};
    for (const auto& entry : fs::directory_iterator(run.folder()))
    {
        spare.size += can_go_whole && entry.is_regular_file() ? entry.file_size() : 0;
        spare.changed_at = std::max(spare.changed_at, entry.last_write_time());
    }
    std::error_code no_maps;
    for (const auto& entry : fs::recursive_directory_iterator(run.folder() / "maps", no_maps))
    {
        spare.size += can_go_whole && entry.is_regular_file() ? entry.file_size() : 0;
    }
    return spare;
}

void drop_past_budget(const job_store& store)
{
    std::vector<spare_run> runs;
    for (const auto& name : store.names())
    {
        ignoring_errors(
            [&]
            {
                if (auto spare = as_spare(store.open(name)))
                {
                    runs.push_back(std::move(*spare));
                }
            });
    }
    std::ranges::sort(runs, std::greater(), &spare_run::changed_at);
    const auto budget = std::min<std::uintmax_t>(limits::spare_runs_size, store.space().capacity / 4);
    std::uintmax_t total = 0;
    bool is_newest_large = true;
    for (std::size_t place = 0; place < runs.size(); ++place)
    {
        const auto& run = runs[place];
        // Small runs are not worth deleting for their size, and must not push out the newest large one.
        const bool is_large = run.size > budget / limits::spare_runs;
        total += is_large ? run.size : 0;
        const bool is_too_much = is_large && !std::exchange(is_newest_large, false) && total > budget;
        if (run.can_go_whole && (is_too_much || place >= limits::spare_runs))
        {
            ignoring_errors([&] { store.remove(run.name); });
        }
        else if (is_too_much)
        {
            ignoring_errors(
                [&]
                {
                    const save_folder folder(store.open(run.name));
                    folder.drop(folder.list());
                });
        }
    }
}
} // namespace

void keep_within_budget(const job_store& store) noexcept
{
    ignoring_errors([&] { drop_past_budget(store); });
}
} // namespace xdist
