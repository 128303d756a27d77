#pragma once

#include <string>
#include <string_view>

namespace xdist
{
/// One line on what to do about a well-known failure that `evidence` shows, or nothing.
std::string remedy_for(std::string_view evidence);
/// Whether an error only says that another rank went away.
bool is_lost_peer(std::string_view error);
} // namespace xdist
