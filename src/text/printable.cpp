#include "text/printable.hpp"

#include "text/utf8.hpp"

namespace xdist
{
namespace
{
/// The length of the colour code that starts `text`, or 0.
std::size_t colour_length(std::string_view text)
{
    const auto last = text.starts_with("\x1B[") ? text.find_first_not_of("0123456789;:", 2) : std::string_view::npos;
    return last != std::string_view::npos && text[last] == 'm' ? last + 1 : 0;
}

/// The length of the control character that starts `text`, or 0. The character's last byte is its code.
std::size_t control_length(std::string_view text)
{
    const auto first = static_cast<unsigned char>(text[0]);
    if (first == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0)
    {
        return 2;
    }
    return (first < ' ' && first != '\n' && first != '\t') || first == 0x7F ? 1 : 0;
}
} // namespace

std::string printable(std::string_view bytes, bool keep_colours)
{
    constexpr std::string_view digits = "0123456789abcdef";
    const auto valid = valid_utf8(bytes);
    std::string text;
    text.reserve(valid.size());
    for (std::string_view rest = valid; !rest.empty();)
    {
        const auto control = control_length(rest);
        if (control == 0)
        {
            text += rest.front();
            rest.remove_prefix(1);
        }
        else if (const auto colour = colour_length(rest))
        {
            text += rest.substr(0, keep_colours ? colour : 0);
            rest.remove_prefix(colour);
        }
        else
        {
            const auto code = static_cast<unsigned char>(rest[control - 1]);
            text += {'\\', 'x', digits[code / 16], digits[code % 16]};
            rest.remove_prefix(control);
        }
    }
    return text;
}
} // namespace xdist
