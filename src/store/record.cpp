#include "store/record.hpp"

#include <zlib.h>

#include "limits.hpp"

namespace xdist
{
std::string checksum_of(std::string_view bytes)
{
    const auto sum = ::crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    return fmt::format("{:08x}", sum);
}

std::string to_record(std::uint64_t number, const raw_message& message)
{
    const auto body = to_stream(message);
    const auto checked = fmt::format("{} {}\n", number, body.size()) + body;
    return checksum_of(checked) + ' ' + checked;
}

std::optional<record> take_record(shared_bytes& bytes)
{
    constexpr std::size_t longest_line = 64;
    constexpr std::size_t checked_from = 9;
    const auto line = bytes.view().substr(0, std::min(bytes.view().substr(0, longest_line).find('\n'), longest_line));
    if (line.size() == bytes.size())
    {
        return std::nullopt;
    }
    const auto words = split(line, ' ');
    const bool has_shape = words.size() == 3 && words[0].size() + 1 == checked_from;
    const auto number = has_shape ? to_integer(words[1]).value_or(-1) : -1;
    const auto size = has_shape ? to_integer(words[2]).value_or(-1) : -1;
    if (number < 0 || size < 0 || std::cmp_greater(size, limits::message))
    {
        throw protocol_error("a record has no valid first line");
    }
    const auto end = line.size() + 1 + static_cast<std::size_t>(size);
    if (end > bytes.size())
    {
        return std::nullopt;
    }
    if (checksum_of(bytes.view().substr(checked_from, end - checked_from)) != words[0])
    {
        throw protocol_error("a record does not match its checksum");
    }
    record taken{.number = static_cast<std::uint64_t>(number),
                 .message = from_stream(bytes.part(line.size() + 1, static_cast<std::size_t>(size)))};
    bytes = bytes.part(end, bytes.size() - end);
    return taken;
}

std::string to_record(std::uint64_t number, const event::any& what)
{
    return to_record(number, codec::encode(what));
}

event::any event_in(const record& stored)
{
    return codec::decode<event::any>(stored.message);
}
} // namespace xdist
