#include "text/strings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <iomanip>

#include <fmt/chrono.h>
#include <fmt/ostream.h>

namespace xdist
{
std::string join(const strings& parts, std::string_view separator)
{
    std::string text;
    for (std::size_t i = 0; i < parts.size(); ++i)
    {
        text.append(i == 0 ? "" : separator).append(parts[i]);
    }
    return text;
}

strings split(std::string_view text, char separator)
{
    strings parts;
    for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator))
    {
        parts.emplace_back(text.substr(0, end));
        text.remove_prefix(end + 1);
    }
    parts.emplace_back(text);
    return parts;
}

std::string in_quotes(const std::string& text)
{
    return fmt::to_string(fmt::streamed(std::quoted(text)));
}

std::string_view trim(std::string_view text)
{
    constexpr std::string_view blanks = " \t\r\n";
    const auto first = text.find_first_not_of(blanks);
    return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lowercase(std::string_view text)
{
    std::string lowered(text);
    std::ranges::transform(lowered, lowered.begin(), [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; });
    return lowered;
}

bool contains(std::string_view text, std::string_view part)
{
    return text.find(part) != std::string_view::npos;
}

void keep_end(std::string& kept, std::string_view bytes, std::size_t most)
{
    kept += bytes.substr(bytes.size() - std::min(bytes.size(), most));
    kept.erase(0, kept.size() - std::min(kept.size(), most));
}

std::optional<std::int64_t> to_integer(std::string_view text)
{
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size())
    {
        return std::nullopt;
    }
    return value;
}

std::string name_ranks(std::string_view noun, std::vector<int> ranks)
{
    std::ranges::sort(ranks);
    strings spans;
    for (std::size_t first = 0; first < ranks.size();)
    {
        auto last = first;
        while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1)
        {
            ++last;
        }
        spans.push_back(last == first ? fmt::to_string(ranks[first]) : fmt::format("{}-{}", ranks[first], ranks[last]));
        first = last + 1;
    }
    return fmt::format("{}{}{}", noun, ranks.size() == 1 ? " " : "s ", join(spans, ", "));
}

std::string counted(std::uint64_t count, std::string_view noun)
{
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_bytes(std::uint64_t bytes)
{
    constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
    auto amount = static_cast<double>(bytes);
    std::size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < units.size(); ++unit)
    {
        amount /= 1024;
    }
    return fmt::format("{:.{}f} {}", amount, unit >= 3 ? 1 : 0, units.at(unit));
}

std::string format_seconds(double seconds)
{
    const auto whole = static_cast<std::int64_t>(seconds);
    if (whole < 60)
    {
        return fmt::format("{:.1f} s", seconds);
    }
    return whole < 3600 ? fmt::format("{} min {} s", whole / 60, whole % 60)
                        : fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

std::string format_time(std::chrono::steady_clock::time_point time)
{
    using wall = std::chrono::system_clock;
    const auto seconds = wall::to_time_t(wall::now() + (time - std::chrono::steady_clock::now()));
    std::tm parts{};
    return fmt::format("{:%F %R}", *::localtime_r(&seconds, &parts));
}

std::string escape_html(std::string_view text)
{
    std::string html;
    for (const char c : text)
    {
        switch (c)
        {
        case '&': html += "&amp;"; break;
        case '<': html += "&lt;"; break;
        case '>': html += "&gt;"; break;
        case '"': html += "&quot;"; break;
        default: html += c;
        }
    }
    return html;
}
} // namespace xdist
