#pragma once

#include <map>

#include "text/strings.hpp"

namespace xdist
{
/// Words for the trials that stand out, by index. `gathered` has each trial's "name=number ..." line. Where no name
/// says which way is better, the first number's lowest and highest are marked.
std::map<std::size_t, std::string> marks_of_trials(const strings& gathered);
} // namespace xdist
