#pragma once

#include <string>
#include <string_view>

namespace xdist
{
inline constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

/// The number of bytes at the end that begin a character whose rest has not arrived.
std::size_t unfinished_tail(std::string_view bytes);
/// Each invalid byte becomes U+FFFD.
std::string valid_utf8(std::string_view bytes);
/// At most `limit` bytes of whole characters, and an ellipsis if some were cut.
std::string shorten(std::string_view text, std::size_t limit);

inline bool is_continuation(char byte)
{
    return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U;
}
} // namespace xdist
