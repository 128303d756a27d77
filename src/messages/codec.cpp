// Turns every message type into a header and frames, and back, from the fields that XDIST_MESSAGE lists.
#include <nlohmann/json.hpp>

#include "errors.hpp"
#include "limits.hpp"
#include "messages/agent_messages.hpp"
#include "messages/rank_messages.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
using json = nlohmann::json;

template <class Message, class Visitor>
void for_each_field(Message& message, const Visitor& visit)
{
    static const auto names = split(Message::field_names, ',');
    std::apply([&, name = names.begin()](auto&... field) mutable { (visit(trim(*name++), field), ...); },
               message.fields());
}

template <class Value>
json json_of(const Value& value)
{
    return value;
}

template <class Value>
json json_of(const std::optional<Value>& value)
{
    return value ? json(*value) : json();
}

template <class Value>
void read_json(const json& given, Value& value)
{
    given.get_to(value);
}

template <class Value>
void read_json(const json& given, std::optional<Value>& value)
{
    value = given.is_null() ? std::nullopt : std::optional(given.get<Value>());
}

void read_json(const json& given, process_stream& stream)
{
    stream = std::min(given.get<process_stream>(), process_stream::stack_dumps);
}

/// The library turns `true` into a number and cuts a large one short, so the result is compared with what was given.
template <class Value>
bool read_field(const json& header, std::string_view name, Value& value)
{
    try
    {
        const auto& given = header.at(name);
        read_json(given, value);
        return json_of(value) == given;
    }
    catch (const json::exception&)
    {
        return false;
    }
}

json parse_header(std::string_view text)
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
        // No field takes one, and converting a large one to an integer is undefined.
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
    // This comes before the fields, since they may be what differs between the versions.
    if (const auto version = header.find("version"); version != header.end() && *version != protocol_version)
    {
        throw protocol_error(concat("a process of another build of xeus-distributed answered (message version ",
                                    shorten(version->dump(), 20), ", not ", protocol_version,
                                    "); restart the kernel after an upgrade, and use one version on every node"));
    }
    return header;
}

template <class Message>
Message read_message(const json& header, const std::vector<shared_bytes>& frames)
{
    Message message;
    std::size_t frames_wanted = 0;
    const auto read_bytes = [&](std::string_view /*name*/, shared_bytes& field)
    {
        field = frames_wanted < frames.size() ? frames[frames_wanted] : shared_bytes();
        ++frames_wanted;
    };
    const auto read_other = [&](std::string_view name, auto& field)
    {
        if (!read_field(header, name, field))
        {
            throw protocol_error(concat("the message '", Message::type, "' has no valid '", name, "'"));
        }
    };
    for_each_field(message, overloaded{read_bytes, read_other});
    if (frames.size() != frames_wanted)
    {
        throw protocol_error(concat("the message '", Message::type, "' has ", counted(frames.size(), "frame"),
                                    " and needs ", frames_wanted));
    }
    return message;
}

template <class... Messages>
void read_any(const raw_message& raw, std::variant<Messages...>& typed)
{
    const auto header = parse_header(raw.header);
    const auto& type = header.at("type").get_ref<const std::string&>();
    const auto read_if_named = [&]<class Message>(std::type_identity<Message> /*candidate*/)
    {
        if (type == Message::type)
        {
            typed = read_message<Message>(header, raw.frames);
        }
        return type == Message::type;
    };
    if (!(read_if_named(std::type_identity<Messages>()) || ...))
    {
        throw protocol_error(concat("a message has the unknown type '", shorten(type, 60), "'"));
    }
}

template <class Variant>
Variant decode_any(const raw_message& raw)
{
    Variant typed;
    read_any(raw, typed);
    return typed;
}

template <class Variant>
raw_message encode_any(const Variant& typed)
{
    raw_message raw;
    json header;
    const auto add_bytes = [&](std::string_view /*name*/, const shared_bytes& field) { raw.frames.push_back(field); };
    const auto add_other = [&](std::string_view name, const auto& field) { header[name] = json_of(field); };
    std::visit(
        [&](const auto& message)
        {
            header["type"] = message.type;
            for_each_field(message, overloaded{add_bytes, add_other});
        },
        typed);
    raw.header = header.dump(-1, ' ', false, json::error_handler_t::replace);
    return raw;
}
} // namespace

raw_message to_agent::encode(const message& typed)
{
    return encode_any(typed);
}

to_agent::message to_agent::decode(const raw_message& raw)
{
    return decode_any<message>(raw);
}

raw_message from_agent::encode(const message& typed)
{
    return encode_any(typed);
}

from_agent::message from_agent::decode(const raw_message& raw)
{
    return decode_any<message>(raw);
}

shared_bytes to_rank::encode(const message& typed)
{
    return shared_bytes(to_stream(encode_any(typed)));
}

to_rank::message to_rank::decode(const shared_bytes& bytes)
{
    return decode_any<message>(from_stream(bytes));
}

shared_bytes from_rank::encode(const message& typed)
{
    return shared_bytes(to_stream(encode_any(typed)));
}

from_rank::message from_rank::decode(const shared_bytes& bytes)
{
    return decode_any<message>(from_stream(bytes));
}
} // namespace xdist
