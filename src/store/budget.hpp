// How much of its disk the store takes. The catalogue chooses what goes.
#pragma once

#include "catalogue/entry.hpp"
#include "store/job_store.hpp"

namespace xdist
{
std::uintmax_t size_on_disk(const stored_job& run);

/// The most that the store takes for what nobody asked to keep.
std::uintmax_t budget_of(const job_store& store);

/// Deletes what can be spared until the rest is within the budget. Errors are ignored.
void keep_within_budget(const job_store& store) noexcept;

/// Deletes what can be spared for an entry of that size, which `run` is about to get. Throws `usage_error` if nobody
/// asked for the entry, and the store would take more than its limit, or than half of what the disk can give it.
void make_room(const job_store& store, const stored_job& run, const entry& coming, std::uintmax_t size);
} // namespace xdist
