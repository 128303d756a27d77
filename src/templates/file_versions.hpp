#pragma once

#include <cstdint>

#include "text/strings.hpp"

namespace xdist
{
/// A number that changes when one of the files is written, replaced or removed.
std::uint64_t version_of_files(const strings& paths);
} // namespace xdist
