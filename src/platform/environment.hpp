#pragma once

#include <map>
#include <optional>
#include <string>

namespace xdist
{
using environment = std::map<std::string, std::string>;

environment own_environment();
std::optional<std::string> lookup(const environment& variables, const std::string& name);
environment with_overrides(const environment& base, environment overrides);
/// TMPDIR, or /tmp.
std::string temp_folder(const environment& variables);
} // namespace xdist
