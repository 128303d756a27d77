#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "options/cell_options.hpp"

namespace xdist
{
/// Replaces `{expression}` and `$name` in a value. It runs after the line is split, so that what
/// a variable holds can never become another option.
using expander = std::function<std::string(const std::string&)>;

/// Reads a line in any accepted spelling and checks each value. Throws `usage_error`.
settings parse_settings(std::string_view line, const expander& expand);
/// `newer` in place of the settings of `older` that it names.
settings override_settings(settings older, const settings& newer);
/// Checks that the settings make sense together. Throws `usage_error`.
cell_options resolve_options(const settings& defaults, const settings& line);
/// A line that parses to these settings.
std::string format_settings(const settings& all);
} // namespace xdist
