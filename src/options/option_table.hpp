#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "options/cell_options.hpp"

namespace xdist
{
/// What an option takes. The kind decides how its fields are filled, and what words such as "off" mean to the option.
enum class value_kind : std::uint8_t
{
    /// A number, a choice or a switch, which the option checks in full.
    plain,
    /// Like `plain`, but "none" turns the option off.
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
/// Null if no option has the name.
const option_spec* option_named(std::string_view name);
/// "None" counts too, since a `{name}` field gives that for Python's None.
bool is_none(std::string_view value);
/// Reads on, true and yes, or off, false, no and none, in any case.
std::optional<bool> as_switch(std::string_view value);
/// A value that was just typed or filled in, with "none" for any word that turns this option off. Throws `usage_error`
/// for a value that would be misread. The options of a stored job skip this step, so that they keep their meaning.
std::string as_meant(const option_spec& option, const std::string& value);
strings option_names();
/// Whether `text` can name a background job. Such a name is never a path, a flag or a hidden file.
bool is_job_name(std::string_view text);
/// The option table as `%%distributed?` shows it.
std::string option_help();
} // namespace xdist
