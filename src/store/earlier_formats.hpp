// Reads what formats 1 and 2 stored as today's entries.
#pragma once

#include "catalogue/catalogue.hpp"
#include "store/stored_job.hpp"

namespace xdist
{
/// Nothing if the record is no `save`. The entry has no id. Throws `protocol_error`.
std::optional<entry> entry_of_format_2(const raw_message& record, const stored_job& run);

/// Adds an entry for each `parcel.` file, with the names that the run's options ask for.
void add_parcel_files(entries& found, const stored_job& run);
/// Throws `usage_error` if the file is damaged.
std::shared_ptr<mapping> load_parcel_file(const stored_job& run, const std::string& file);
} // namespace xdist
