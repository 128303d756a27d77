#pragma once

#include <memory>
#include <vector>

#include "catalogue/entry.hpp"
#include "options/cell_options.hpp"
#include "platform/shared_memory.hpp"

namespace xdist
{
/// Which of a cell's names one rank has to bring back.
struct result_share
{
    bool pulled = false;
    bool gathered = false;

    bool is_owed() const { return pulled || gathered; }
    auto operator<=>(const result_share&) const = default;
};

/// The one rule for who owes what. `ranks` is the number of ranks in the trial.
result_share share_of(const cell_options& options, int rank, int ranks);

/// Values that one rank has handed over. The core never looks inside them.
struct parcel
{
    /// A save holds what could be rescued from a cell that failed, or a group's copy that the notebook replaced.
    bool is_save = false;
    /// Counts the restarts before the parcel was made.
    int attempt = 0;
    /// As in events: `task` is the rank, or a sweep's trial, and `member` is the rank within that trial.
    int task = 0;
    int member = 0;
    /// How long the rank had worked on the cell.
    double seconds = 0;
    std::shared_ptr<mapping> data;
    /// The rank's own account of the values. It is empty for a parcel that was read from a stored outcome.
    entry described{};
};

/// Owns every parcel of a cell, from the moment that a rank announces a parcel until the notebook or the store has it.
class result_set
{
public:
    void add(parcel arrived) { m_parcels.push_back(std::move(arrived)); }
    /// The parcels, in the order of their arrival.
    const std::vector<parcel>& all() const { return m_parcels; }
    /// Keeps only the parcels of the attempt that ran longest, to bound the memory of a cell that restarts often. The
    /// newest attempt may have failed at once.
    void keep_longest_attempt();

private:
    std::vector<parcel> m_parcels;
};
} // namespace xdist
