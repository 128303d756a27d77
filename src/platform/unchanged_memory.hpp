#pragma once

#include <cstdint>
#include <string_view>

namespace xdist
{
/// Whether `used` still equals `original`. Both are private mappings of the same part of one sealed file. Only the
/// pages that this process has written to are read, so gigabytes that were left alone take milliseconds.
bool is_unchanged(std::string_view used, std::string_view original);
/// A sum over the whole 8-byte words, each mixed with its position. `transfer/loans/digests.py` computes the same sum
/// on a GPU, which no library's hash would allow.
std::uint64_t sum_of_words(std::string_view bytes);
} // namespace xdist
