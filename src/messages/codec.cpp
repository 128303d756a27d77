#include "messages/codec.hpp"

#include "limits.hpp"
#include "messages/agent_messages.hpp"
#include "messages/rank_messages.hpp"

namespace xdist
{
namespace
{
/// The offset is read once, so that a time is unchanged by encoding and decoding.
std::chrono::nanoseconds steady_to_wall()
{
    static const auto offset = std::chrono::system_clock::now().time_since_epoch() - clock::now().time_since_epoch();
    return offset;
}
} // namespace

codec::json codec::json_of(const time_point& time)
{
    return time == never ? json() : json((time.time_since_epoch() + steady_to_wall()).count());
}

void codec::read_json(const json& given, time_point& time)
{
    // The bounds keep all arithmetic on the time from overflowing.
    constexpr std::int64_t latest = 5'000'000'000'000'000'000;
    const auto since_1970 = given.is_null() ? 0 : std::clamp<std::int64_t>(given.get<std::int64_t>(), 0, latest);
    time = given.is_null() ? never : time_point(std::chrono::nanoseconds(since_1970) - steady_to_wall());
}

codec::json codec::parse_header(std::string_view text)
{
    if (text.size() > limits::message)
    {
        throw protocol_error("a message is over the size limit");
    }
    const auto check = [](int depth, json::parse_event_t /*event*/, json& value)
    {
        // Copying and comparing JSON recurse, so a deep value must not get in.
        if (depth > 32)
        {
            throw protocol_error("a message is nested too deeply");
        }
        // No field takes a float, and converting a large float to an integer is undefined.
        if (value.is_number_float())
        {
            throw protocol_error("a message has a number that is not an integer");
        }
        return true;
    };
    auto header = json::parse(text, check, false);
    if (!header.is_object() || !header.contains("type") || !header["type"].is_string())
    {
        throw protocol_error("a message is not a JSON object with a type");
    }
    // The version is checked before the fields, since the fields may differ between versions.
    if (const auto version = header.find("version"); version != header.end() && *version != protocol_version)
    {
        throw protocol_error(
            fmt::format("a process of another build of xeus-distributed answered (message version {}, not {}); restart "
                        "the kernel after an upgrade, and use one version on every node",
                        shorten(version->dump(), 20), protocol_version));
    }
    return header;
}

raw_message to_agent::encode(const message& typed)
{
    return codec::encode(typed);
}

to_agent::message to_agent::decode(const raw_message& raw)
{
    return codec::decode<message>(raw);
}

raw_message from_agent::encode(const message& typed)
{
    return codec::encode(typed);
}

from_agent::message from_agent::decode(const raw_message& raw)
{
    return codec::decode<message>(raw);
}

shared_bytes to_rank::encode(const message& typed)
{
    return shared_bytes(to_stream(codec::encode(typed)));
}

to_rank::message to_rank::decode(const shared_bytes& bytes)
{
    return codec::decode<message>(from_stream(bytes));
}

shared_bytes from_rank::encode(const message& typed)
{
    return shared_bytes(to_stream(codec::encode(typed)));
}

from_rank::message from_rank::decode(const shared_bytes& bytes)
{
    return codec::decode<message>(from_stream(bytes));
}
} // namespace xdist
