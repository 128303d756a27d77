#include "text/utf8.hpp"

#include <algorithm>

namespace xdist
{
namespace
{
std::size_t announced_length(unsigned char lead)
{
    if (lead < 0x80)
    {
        return 1;
    }
    if (lead < 0xC2 || lead > 0xF4)
    {
        return 0;
    }
    if (lead < 0xE0)
    {
        return 2;
    }
    return lead < 0xF0 ? 3 : 4;
}

/// The length of the valid character that starts `bytes`, or 0.
std::size_t character_length(std::string_view bytes)
{
    const auto lead = static_cast<unsigned char>(bytes.front());
    const auto length = announced_length(lead);
    if (length <= 1)
    {
        return length;
    }
    if (bytes.size() < length || !std::ranges::all_of(bytes.substr(1, length - 1), is_continuation))
    {
        return 0;
    }
    const auto second = static_cast<unsigned char>(bytes[1]);
    const bool overlong = (lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90);
    const bool surrogate = lead == 0xED && second > 0x9F;
    const bool beyond_unicode = lead == 0xF4 && second > 0x8F;
    return overlong || surrogate || beyond_unicode ? 0 : length;
}
} // namespace

std::size_t unfinished_tail(std::string_view bytes)
{
    for (std::size_t tail = 1; tail <= std::min<std::size_t>(3, bytes.size()); ++tail)
    {
        const char byte = bytes[bytes.size() - tail];
        if (!is_continuation(byte))
        {
            return announced_length(static_cast<unsigned char>(byte)) > tail ? tail : 0;
        }
    }
    return 0;
}

std::string valid_utf8(std::string_view bytes)
{
    std::string text;
    text.reserve(bytes.size());
    std::size_t valid = 0;
    while (valid < bytes.size())
    {
        // Whole floods of output pass through here, and are nearly all ASCII.
        if (static_cast<unsigned char>(bytes[valid]) < 0x80)
        {
            ++valid;
            continue;
        }
        if (const auto length = character_length(bytes.substr(valid)))
        {
            valid += length;
            continue;
        }
        text.append(bytes.substr(0, valid)).append(replacement_character);
        bytes.remove_prefix(valid + 1);
        valid = 0;
    }
    return text.append(bytes);
}

std::string shorten(std::string_view text, std::size_t limit)
{
    if (text.size() <= limit)
    {
        return std::string(text);
    }
    text = text.substr(0, limit);
    text.remove_suffix(unfinished_tail(text));
    return std::string(text) + "…";
}
} // namespace xdist
