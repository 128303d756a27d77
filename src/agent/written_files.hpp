#pragma once

#include "platform/files.hpp"

namespace xdist
{
/// Removes a job's folder, but first moves out what the user's modules wrote beside their own files in `modules`.
/// The survey's file `sent` gives the place for those on its first line, and then each file that it put there itself.
void remove_job_folder(const fs::path& folder) noexcept;
} // namespace xdist
