// A run's blobs are files that are named after their content. Ranks that hold equal values, and saves that share frozen
// weights, so store them once without talking to each other.
#pragma once

#include <functional>
#include <memory>

#include "platform/files.hpp"
#include "platform/shared_memory.hpp"
#include "store/presence.hpp"

namespace xdist
{
/// XXH3's 128 bits, as hexadecimal digits.
std::string blob_name_of(std::string_view bytes);

/// Returns the blob's name once `folder` has it, whoever wrote it. The blob is not yet safe from a power cut.
/// `still_working` is called now and then. Throws `std::system_error`.
std::string put_blob(const fs::path& folder, std::string_view bytes, const presence& writer,
                     const std::function<void()>& still_working);

/// Throws `std::runtime_error` with the problem, if the file is missing or does not match its name.
std::shared_ptr<mapping> map_blob(const fs::path& folder, const std::string& name);
} // namespace xdist
