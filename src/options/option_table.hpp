#pragma once

#include <string>
#include <vector>

#include "options/cell_options.hpp"

namespace xdist
{
struct option_spec
{
    std::string name;
    std::string usage;
    std::string meaning;
    std::string fallback;
    /// Throws `usage_error` with what the value should have been.
    void (*apply)(cell_options&, const std::string& value);
};

const std::vector<option_spec>& option_table();
/// Null if there is none.
const option_spec* option_named(std::string_view name);
/// `None` is what `{name}` gives for Python's.
bool is_none(std::string_view value);
strings option_names();
/// Whether it can name a background job. Such a name is never a path, a flag or a hidden file.
bool is_job_name(std::string_view text);
/// The table as `%%distributed?` shows it.
std::string option_help();
} // namespace xdist
