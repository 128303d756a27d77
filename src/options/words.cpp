#include "options/words.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "errors.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
std::size_t blank_length(std::string_view text)
{
    // After the ASCII blanks come the no-break, thin, narrow, ideographic and zero-width spaces and the byte order mark
    // of pasted text.
    constexpr std::array<std::string_view, 10> blanks{" ",      "\t",     "\r",     "\n",     "\u00A0",
                                                      "\u2009", "\u202F", "\u3000", "\u200B", "\uFEFF"};
    const auto* found = std::ranges::find_if(blanks, [&](auto blank) { return text.starts_with(blank); });
    return found == blanks.end() ? 0 : found->size();
}

/// Moves the quoted text at the start of `rest` to `into`.
void take_quoted(std::string_view& rest, std::string& into, std::string_view where)
{
    const char quote = rest.front();
    for (std::size_t i = 1; i < rest.size(); ++i)
    {
        if (rest[i] == quote)
        {
            rest.remove_prefix(i + 1);
            return;
        }
        if (quote == '"' && rest[i] == '\\' && i + 1 < rest.size() && (rest[i + 1] == '"' || rest[i + 1] == '\\'))
        {
            ++i;
        }
        into += rest[i];
    }
    throw usage_error(fmt::format("no closing quote in {}: {}", where, shorten(rest, 60)));
}

/// The length of the `{...}`, `[...]` or `(...)` that starts `text`, or 1 if it never closes.
std::size_t braces_length(std::string_view text)
{
    const char opening = text.front();
    const char closing = "}])"[std::string_view("{[(").find(opening)];
    int depth = 0;
    const auto longest = std::min<std::size_t>(text.size(), 1024);
    for (std::size_t i = 0; i < longest; ++i)
    {
        depth += static_cast<int>(text[i] == opening) - static_cast<int>(text[i] == closing);
        if (depth == 0)
        {
            return i + 1;
        }
    }
    return 1;
}

/// Whether an option that begins with `start` has come to a Python expression.
bool is_in_expression(std::string_view start)
{
    const bool is_result = start.starts_with("pull=") || start.starts_with("gather=");
    return start.starts_with("each=") || (is_result && start.find('=') != start.rfind('='));
}

enum class syntax : std::uint8_t
{
    options,
    shell,
    /// A shell's syntax, before the `{fields}` are filled in.
    shell_with_fields
};

word take_word(std::string_view& rest, syntax rules, std::string_view where)
{
    const bool is_option = rules == syntax::options;
    word result;
    while (!rest.empty() && blank_length(rest) == 0)
    {
        const char c = rest.front();
        if (c == '"' || c == '\'')
        {
            result.quoted = true;
            take_quoted(rest, result.text, where);
            continue;
        }
        if (is_option && (rest.starts_with("“") || rest.starts_with("‘")))
        {
            throw usage_error(fmt::format("curly quote at {}; use straight quotes", shorten(rest, 60)));
        }
        if (c == '\\' && rest.size() > 1)
        {
            rest.remove_prefix(1);
        }
        if (c == '=' && result.equals == std::string::npos)
        {
            result.equals = result.text.size();
        }
        // Brackets in an expression hold Python, whose quotes must stay: ["a"] is not [a].
        const bool opens_python = is_option && (c == '[' || c == '(') && is_in_expression(result.text);
        const auto length = opens_python || (rules != syntax::shell && c == '{') ? braces_length(rest) : 1;
        result.text += rest.substr(0, length);
        rest.remove_prefix(length);
    }
    return result;
}

std::vector<word> take_words(std::string_view rest, syntax rules, std::string_view where)
{
    std::vector<word> words;
    const auto length = rest.size();
    while (!rest.empty() && (rules != syntax::options || rest.front() != '#'))
    {
        if (const auto blank = blank_length(rest))
        {
            rest.remove_prefix(blank);
        }
        else
        {
            const auto start = length - rest.size();
            auto& taken = words.emplace_back(take_word(rest, rules, where));
            taken.start = start;
            // Only an unquoted ~ means the home, so it is marked here: quotes are gone when homes are filled in.
            if (rules != syntax::options && taken.text == "~" && length - rest.size() == start + 1)
            {
                taken.text = "~/";
            }
        }
    }
    return words;
}

std::size_t edit_distance(std::string_view from, std::string_view to)
{
    std::vector<std::size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char c : from)
    {
        auto diagonal = row[0]++;
        for (std::size_t j = 1; j < row.size(); ++j)
        {
            const auto replaced = diagonal + (c == to[j - 1] ? 0 : 2);
            diagonal = row[j];
            row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
        }
    }
    return row.back();
}
} // namespace

std::vector<word> option_words(std::string_view line)
{
    return take_words(line, syntax::options, "the options");
}

strings shell_words(std::string_view text, std::string_view option)
{
    strings result;
    for (auto& found : take_words(text, syntax::shell, option))
    {
        result.push_back(std::move(found.text));
    }
    return result;
}

std::string expand_words(std::string_view text, std::string_view option, const expander& expand, field_use of_word)
{
    text = trim(text);
    const bool is_braced = text.starts_with('{') && braces_length(text) == text.size();
    if (is_braced || (text.starts_with('$') && text.find_first_of(" \t/") == std::string_view::npos))
    {
        return expand(std::string(text), field_use::words);
    }
    strings quoted;
    for (const auto& found : take_words(text, syntax::shell_with_fields, option))
    {
        quoted.push_back(in_quotes(expand(found.text, of_word)));
    }
    return join(quoted, " ");
}

std::string nearest(std::string_view text, const strings& candidates)
{
    const auto lowered = lowercase(text.substr(0, 64));
    // The distance is relative to the lengths, or the shortest candidate would be nearest to everything.
    return *std::ranges::min_element(candidates, {},
                                     [&](const std::string& candidate)
                                     {
                                         return static_cast<double>(edit_distance(lowered, candidate)) /
                                                static_cast<double>(lowered.size() + candidate.size());
                                     });
}
} // namespace xdist
