#pragma once

#include <string>
#include <string_view>

namespace xdist
{
/// The length of the tqdm progress bar that starts the line, with its padding, or 0.
std::size_t length_of_bar(std::string_view line);
/// Whether the line is Gloo's greeting, or a `Trainer`'s log of a step, which the charts show already.
bool is_routine(std::string_view line);
/// The text without the timings of transformers' Trainer, if it has them. A user's own timings may be the result.
std::string without_timings(std::string_view text);
bool is_warning(std::string_view line);
/// The line without torch's prefix of rank and time, which differs between otherwise equal lines.
std::string without_rank_and_time(std::string_view line);
} // namespace xdist
