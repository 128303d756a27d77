// The three decisions about what runs have left: which entry is best for a name, which to keep, and which to evict.
// Each is a function of entries alone.
#pragma once

#include <span>

#include "catalogue/entry.hpp"

namespace xdist
{
using entries = std::vector<entry>;

/// A way to get a name. The numbers are positions among the run's entries.
struct choice
{
    std::size_t main = 0;
    /// The other ranks' entries that hold the rest of a sharded value.
    std::vector<std::size_t> peers;
    /// False if the values mix two steps, or if the sharded ones lack a part.
    bool is_whole = true;
    /// The ranks whose entries hold other weights under the name, which `main` therefore lacks.
    std::vector<int> other_parts;
};

/// Leaves one entry for each id.
entries without_duplicates(entries run);

/// The ways to get the name, the best first: the latest whole step, whichever rank saved it and for whatever reason.
/// An attempt that finished the name comes first, and an attempt or a rank that never changed it comes last. A sharded
/// entry for which some rank has no part is a choice only for its unsharded names, and is not whole.
std::vector<choice> best_for(const entries& run, const std::string& name);

/// The attempt whose work is worth most. `run` must not be empty.
int longest_attempt(const entries& run);
/// Whether to keep each entry of a run that is in `attempt`. An autosave stays until a later one is whole, which for
/// a sharded one is known up to `whole_round`. Of the attempts before the last two, only the longest stays.
/// The last few resume points stay, whichever attempt made them.
std::vector<bool> to_keep(const entries& run, int attempt, int whole_round);

/// What deleting a run's entries would cost.
enum class worth : std::uint8_t
{
    /// Every entry has been bound, or a later state of its values has.
    bound,
    /// Some entry is the only copy of something that nobody asked for.
    only_copy,
    /// The results that `resume=on` takes over, in place of training again.
    finished_work,
    /// The only copy of something that was asked for, of one rank's part of a model, of a map's batches,
    /// or of the resume points of unfinished work.
    irreplaceable
};
worth worth_of(const entries& run);

struct run_in_store
{
    worth value = worth::bound;
    std::uintmax_t size = 0;
};
struct eviction
{
    std::size_t run = 0;
    /// Otherwise the run keeps its output and curves.
    bool is_whole = false;

    bool operator==(const eviction&) const = default;
};
/// What to delete, in order, so that all but the irreplaceable runs fit in `budget`. `runs` are the newest first.
/// The less a run is worth, the sooner it goes. The newest large one that is not bound never goes.
std::vector<eviction> to_evict(std::span<const run_in_store> runs, std::uintmax_t budget);
} // namespace xdist
