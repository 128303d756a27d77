// A store that takes no more runs, as the output of a Kaggle session is in the next one.
#pragma once

#include "options/cell_options.hpp"
#include "platform/files.hpp"

namespace xdist
{
/// Whether the folder holds runs and cannot be written to. Root could write anyway, and respects the mode.
bool is_read_only_store(const fs::path& folder);

/// Beside a read-only store, new runs go to a folder of its name in the working directory, which is what Kaggle keeps.
/// If something else has that name, they go to the default store.
void settle_store(cell_options& options);
} // namespace xdist
