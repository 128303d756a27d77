#include "failure/stack.hpp"

#include <algorithm>
#include <ranges>

namespace xdist
{
namespace
{
const cell_source* source_of(const frame& where, const cell_sources& sources)
{
    const auto found = sources.find(where.file.substr(where.file.rfind('/') + 1));
    return found == sources.end() ? nullptr : &found->second;
}

std::optional<frame> parse_frame(std::string_view line)
{
    constexpr std::string_view start = "  File \"";
    constexpr std::string_view before_line = "\", line ";
    constexpr std::string_view before_function = " in ";
    const auto file_end = line.rfind(before_line);
    if (!line.starts_with(start) || file_end == std::string_view::npos || file_end < start.size())
    {
        return std::nullopt;
    }
    const auto rest = line.substr(file_end + before_line.size());
    const auto line_end = rest.find(before_function);
    if (line_end == std::string_view::npos)
    {
        return std::nullopt;
    }
    return frame{.file = std::string(line.substr(start.size(), file_end - start.size())),
                 .line = static_cast<int>(to_integer(rest.substr(0, line_end)).value_or(0)),
                 .function = std::string(rest.substr(line_end + before_function.size()))};
}

/// Recognises a decorator's inner function, whose name says nothing about what was called.
bool is_wrapper(const frame& where)
{
    return contains(where.function, "wrap") || where.function.starts_with('_') || where.function == "inner" ||
           where.function == "decorate_context";
}
} // namespace

stack parse_stack(std::string_view dump)
{
    stack frames;
    bool is_crashed_thread = false;
    for (const auto& line : split(dump, '\n'))
    {
        if (line.ends_with("(most recent call first):"))
        {
            // A crash lists every thread, the main one last. The thread that crashed tells more.
            if (is_crashed_thread && !frames.empty())
            {
                break;
            }
            is_crashed_thread = line.starts_with("Current thread");
            frames.clear();
        }
        else if (const auto where = parse_frame(line); where && !contains(where->file, "/xeus_distributed/"))
        {
            frames.push_back(*where);
        }
    }
    return frames;
}

std::string describe_place(const stack& frames, const cell_sources& sources)
{
    const auto own =
        std::ranges::find_if(frames, [&](const frame& where) { return source_of(where, sources) != nullptr; });
    if (own == frames.end())
    {
        return frames.empty() ? "outside the cell's code"
                              : fmt::format("outside the cell's code, in `{}`", frames.front().function);
    }
    const auto& label = source_of(*own, sources)->label;
    const auto outermost = *std::ranges::find_if(frames | std::views::reverse, [&](const frame& where)
                                                 { return source_of(where, sources) != nullptr; });
    auto place =
        own->file == outermost.file ? fmt::format("line {}", own->line) : fmt::format("{}, line {}", label, own->line);
    const auto called = std::find_if_not(std::make_reverse_iterator(own), frames.rend(), is_wrapper);
    const auto& function = called == frames.rend() ? own->function : called->function;
    return function == "<module>" ? place : fmt::format("{}, in `{}`", place, function);
}

std::string describe_frames(const stack& frames, const cell_sources& sources)
{
    std::string text;
    for (const auto& where : frames | std::views::reverse)
    {
        if (const auto* source = source_of(where, sources))
        {
            const auto lines = split(source->text, '\n');
            const bool known = where.line >= 1 && std::cmp_less_equal(where.line, lines.size());
            text += fmt::format("    {}, line {}: {}\n", source->label, where.line,
                                known ? trim(lines[static_cast<std::size_t>(where.line - 1)]) : "");
        }
        else if (&where == &frames.front())
        {
            text += fmt::format("    {}, line {}, in {}\n", where.file, where.line, where.function);
        }
    }
    return text;
}
} // namespace xdist
