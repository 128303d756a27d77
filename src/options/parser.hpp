#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "options/cell_options.hpp"
#include "options/fields.hpp"

namespace xdist
{
/// Reads a line in any accepted spelling and checks each value. Throws `usage_error`.
settings parse_settings(std::string_view line, const expander& expand);
/// Whether a line of a cell could stand among its options. A value that has a field is not checked.
bool reads_as_options(std::string_view line);
/// Returns `older` with the settings of `newer` added. Each replaces those of the same name, except that env= adds up.
settings override_settings(settings older, const settings& newer);
/// Checks that the settings make sense together. Throws `usage_error`.
cell_options resolve_options(const settings& defaults, const settings& line);
/// Adds settings that count only where neither the cell nor the defaults have their own.
cell_options with_fallbacks(const cell_options& options, const settings& fallbacks);
/// A line that parses to these settings, with the stand-ins of secrets in place of their values.
std::string format_settings(const settings& all);
} // namespace xdist
