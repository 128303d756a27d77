#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "options/cell_options.hpp"

namespace xdist
{
/// What an option takes. The kind decides how its fields are filled, and what words such as "off" mean to it.
enum class value_kind : std::uint8_t
{
    /// A number, a choice or a switch, which the option checks in full.
    plain,
    /// The same, where "none" turns the option off.
    optional,
    name,
    path,
    list,
    /// Names of variables, which may well be `off` or `on`.
    variables,
    expression,
    arguments,
    flags,
    assignment
};

struct option_spec
{
    std::string name;
    value_kind kind;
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
/// Reads on, true and yes, or off, false, no and none, in any case.
std::optional<bool> as_switch(std::string_view value);
/// A value that was just typed or filled in, with "none" for any word that turns this option off. Throws `usage_error`
/// for one that would be misread. The options of a stored job skip this, so that they keep their meaning.
std::string as_meant(const option_spec& option, const std::string& value);
strings option_names();
/// Whether it can name a background job. Such a name is never a path, a flag or a hidden file.
bool is_job_name(std::string_view text);
/// The table as `%%distributed?` shows it.
std::string option_help();
} // namespace xdist
