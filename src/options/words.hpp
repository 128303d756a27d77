#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "options/fields.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// One word of an option line, without its quotes.
struct word
{
    std::string text;
    /// Where the word's first unquoted '=' is, or npos.
    std::size_t equals = std::string::npos;
    bool quoted = false;
    /// Where the word begins in the line.
    std::size_t start = 0;
};

/// Splits an option line at blanks of any kind. `{...}` stays whole, and a word that starts with '#' ends the line.
std::vector<word> option_words(std::string_view line);
/// Splits as a POSIX shell does, and expands nothing. `option` is for the error message.
strings shell_words(std::string_view text, std::string_view option);
/// Expands each word of a shell-style text by itself, so that a path with a blank stays one word. A text that is all
/// one field holds the words themselves. The result is for `shell_words`.
std::string expand_words(std::string_view text, std::string_view option, const expander& expand, field_use of_word);
/// The candidate that takes the fewest edits to reach.
std::string nearest(std::string_view text, const strings& candidates);
} // namespace xdist
