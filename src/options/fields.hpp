#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace xdist
{
/// What a text with fields is for, which decides how a Python value is written, and whether a field may stay unfilled.
enum class field_use : std::uint8_t
{
    value,
    /// A sequence gives its items, with commas between them.
    list,
    /// A sequence gives its items, each quoted as for a shell.
    words,
    /// One of a script's arguments, which may be a template for that script.
    argument,
    /// NAME=VALUE for the environment. The value may be a template too, or a secret.
    assignment,
    /// Python's code, which has braces of its own.
    expression
};

/// Replaces `{expression}` and `$name` in a value. Expansion comes after the line is split, so that what a variable
/// holds can never become another option.
using expander = std::function<std::string(const std::string&, field_use)>;
} // namespace xdist
