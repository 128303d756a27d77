#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>

namespace xdist
{
using strings = std::vector<std::string>;

std::string join(const strings& parts, std::string_view separator);
/// Keeps empty parts, so that "a,,b" has three.
strings split(std::string_view text, char separator);
/// Quotes the text, with a backslash before each quote and backslash inside.
std::string in_quotes(const std::string& text);
std::string_view trim(std::string_view text);
/// Changes only ASCII letters.
std::string lowercase(std::string_view text);
bool contains(std::string_view text, std::string_view part);
/// Appends `bytes`, and then drops all but the last `most`.
void keep_end(std::string& kept, std::string_view bytes, std::size_t most);
/// Returns nothing unless the whole text is one decimal integer.
std::optional<std::int64_t> to_integer(std::string_view text);

/// "rank 3" or "ranks 0, 2-7", with `noun` in the singular.
std::string name_ranks(std::string_view noun, std::vector<int> ranks);
/// "1 rank" or "2 ranks".
std::string counted(std::uint64_t count, std::string_view noun);
std::string format_bytes(std::uint64_t bytes);
std::string format_seconds(double seconds);
/// The local date and time, to the minute.
std::string format_time(std::chrono::steady_clock::time_point time);
std::string escape_html(std::string_view text);
} // namespace xdist
