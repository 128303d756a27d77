#pragma once

#include <string>
#include <string_view>

namespace xdist
{
/// How much of the line is a progress bar as tqdm draws it, with its padding. It is 0 if the line starts with none.
std::size_t length_of_bar(std::string_view line);
bool is_warning(std::string_view line);
/// The line without the rank and the time that torch puts in front, which differ where the rest is the same.
std::string without_rank_and_time(std::string_view line);
} // namespace xdist
