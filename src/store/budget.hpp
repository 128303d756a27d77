#pragma once

#include "store/job_store.hpp"

namespace xdist
{
/// Deletes the oldest of what can be spared, until the rest is within the budget. That is a run whose results have been
/// bound, one that left nothing, and saves that nobody asked for. The newest always stays. Errors are ignored.
void keep_within_budget(const job_store& store) noexcept;
} // namespace xdist
