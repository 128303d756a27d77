#include "output/line_kinds.hpp"

#include "text/strings.hpp"
#include <algorithm>
#include <cctype>

namespace xdist
{
namespace
{
bool is_digit_at(std::string_view text, std::size_t place)
{
    return place < text.size() && std::isdigit(static_cast<unsigned char>(text[place])) != 0;
}

std::string_view without_rank(std::string_view line)
{
    const auto end = line.starts_with("[rank") ? line.find_first_not_of("0123456789", 5) : std::string_view::npos;
    return end != std::string_view::npos && line.substr(end).starts_with("]:") ? line.substr(end + 2) : line;
}

/// Where the time ends in a prefix such as "[W1226 16:57:03.975 " or "W1226 16:57:03.975000 4711 ", or else 0.
std::size_t end_of_time(std::string_view line)
{
    const std::size_t level = line.starts_with('[') ? 1 : 0;
    const bool has_one = line.size() > level + 14 && contains("IWE", line.substr(level, 1)) &&
                         is_digit_at(line, level + 1) && contains(line.substr(0, level + 10), ":");
    return has_one ? std::min(line.find_first_not_of("0123456789:. ", level + 1), line.size()) : 0;
}
} // namespace

std::size_t length_of_bar(std::string_view line)
{
    // A bar ends in text such as "[00:03<46:58, 35.4it/s, loss=0.1]".
    for (auto start = line.find(" ["); start != std::string_view::npos; start = line.find(" [", start + 1))
    {
        if (!is_digit_at(line, start + 2))
        {
            continue;
        }
        auto end = start + 1;
        for (int depth = 0; end < line.size() && (end == start + 1 || depth > 0); ++end)
        {
            depth += static_cast<int>(line[end] == '[') - static_cast<int>(line[end] == ']');
        }
        const auto inside = line.substr(start, end - start);
        const bool has_rate =
            contains(inside, ":") && contains(inside, ", ") && (contains(inside, "/s") || contains(inside, "s/"));
        return has_rate && inside.ends_with(']') ? std::min(line.find_first_not_of(' ', end), line.size()) : 0;
    }
    return 0;
}

bool is_routine(std::string_view line)
{
    const bool is_greeting =
        line.starts_with("[Gloo] Rank ") && contains(line, "Expected number of connected peer ranks");
    return is_greeting || line.starts_with("[Trainer log] {");
}

std::string without_timings(std::string_view text)
{
    std::string rest(text);
    if (!contains(text, "_runtime") || !contains(text, "_samples_per_second"))
    {
        return rest;
    }
    for (const std::string_view name : {"_runtime", "_per_second", "_model_preparation_time"})
    {
        for (auto place = rest.find(name); place != std::string::npos; place = rest.find(name, place + 1))
        {
            const auto end_of_name = place + name.size();
            const auto number = std::min(rest.find_first_not_of("'\"\\:= ", end_of_name), rest.size());
            if (contains(rest.substr(end_of_name, number - end_of_name), ":") && is_digit_at(rest, number))
            {
                rest.erase(number, rest.find_first_not_of("0123456789.e+-", number) - number);
            }
        }
    }
    return rest;
}

bool is_warning(std::string_view line)
{
    const auto rest = without_rank(line);
    return contains(rest, "Warning:") || contains(rest, "WARNING") ||
           (end_of_time(rest) > 0 && contains(rest.substr(0, 2), "W"));
}

std::string without_rank_and_time(std::string_view line)
{
    const auto rest = without_rank(line);
    return std::string(rest.substr(end_of_time(rest)));
}
} // namespace xdist
