#pragma once

#include "options/parser.hpp"

namespace xdist
{
/// A `%distributed` line.
struct command
{
    std::string name;
    /// For config and check, which take a cell's options: the rest of the line as it was typed. For a command that
    /// takes a name: the `group=` or `background=` in front of the name, if any.
    std::string options;
    /// For the other commands: the rest of the line as expanded words.
    strings words;
};

strings command_names();
/// An empty line means status. Throws `usage_error`.
command parse_command(std::string_view line, const expander& expand);
} // namespace xdist
