#pragma once

#include <string>

#include "options/cell_options.hpp"

namespace xdist
{
/// Fills in a leading `~` or `~user`. Throws `usage_error` if that user has no home.
std::string path_with_home(const std::string& path);
/// For an argument or a variable, which need not be a path: fills in `~/` at the text's start, after a `=`, and in a
/// list of paths. Hydra's `~key` stays.
std::string text_with_home(const std::string& text);
/// Fills in this machine's home. Values for the nodes of ssh or Ray stay, since their homes may be elsewhere.
void fill_in_homes(cell_options& options);
} // namespace xdist
