// Turns any message type into a header and frames, and back, from the fields that XDIST_MESSAGE lists.
#pragma once

#include <optional>
#include <variant>

#include <nlohmann/json.hpp>

#include "errors.hpp"
#include "messages/raw_message.hpp"
#include "platform/time.hpp"
#include "text/strings.hpp"
#include "text/utf8.hpp"

namespace xdist::codec
{
using json = nlohmann::json;

/// Throws `protocol_error` unless the text is a JSON object with a type, and of this version if it gives one.
json parse_header(std::string_view text);
/// A time travels as nanoseconds since 1970, since steady times mean nothing after a reboot. `never` is null.
json json_of(const time_point& time);
void read_json(const json& given, time_point& time);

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
    if constexpr (requires { value.fields(); })
    {
        json object;
        for_each_field(value, [&](std::string_view name, const auto& field) { object[name] = json_of(field); });
        return object;
    }
    else if constexpr (requires { value.front().fields(); })
    {
        auto list = json::array();
        for (const auto& item : value)
        {
            list.push_back(json_of(item));
        }
        return list;
    }
    else if constexpr (requires { value.has_value(); })
    {
        return value ? json_of(*value) : json();
    }
    else
    {
        return value;
    }
}

template <class Value>
void read_json(const json& given, Value& value)
{
    if constexpr (requires { value.fields(); })
    {
        for_each_field(value, [&](std::string_view name, auto& field) { read_json(given.at(name), field); });
    }
    else if constexpr (requires { value.front().fields(); })
    {
        for (const auto& item : given)
        {
            read_json(item, value.emplace_back());
        }
    }
    else if constexpr (requires { value.has_value(); })
    {
        value.reset();
        if (!given.is_null())
        {
            read_json(given, value.emplace());
        }
    }
    else
    {
        given.get_to(value);
    }
}

/// The JSON library turns `true` into a number and cuts a large number short, so the result is compared with the input.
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
            throw protocol_error(fmt::format("the message '{}' has no valid '{}'", Message::type, name));
        }
    };
    for_each_field(message, overloaded{read_bytes, read_other});
    if (frames.size() != frames_wanted)
    {
        throw protocol_error(fmt::format("the message '{}' has {} and needs {}", Message::type,
                                         counted(frames.size(), "frame"), frames_wanted));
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
        throw protocol_error(fmt::format("a message has the unknown type '{}'", shorten(type, 60)));
    }
}

/// Throws `protocol_error` for an unknown type, a missing or wrong field, or another version.
template <class Variant>
Variant decode(const raw_message& raw)
{
    Variant typed;
    read_any(raw, typed);
    return typed;
}

template <class Variant>
raw_message encode(const Variant& typed)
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
} // namespace xdist::codec
