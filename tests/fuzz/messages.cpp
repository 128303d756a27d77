// Whatever a peer sends, as a message or a stack dump, is read faithfully or refused with a `protocol_error`.
#include <cstdlib>

#include "background/messages.hpp"
#include "errors.hpp"
#include "failure/stack.hpp"
#include "messages/chunks.hpp"
#include "store/record.hpp"

namespace
{
using namespace xdist;

void require(bool holds)
{
    if (!holds)
    {
        std::abort();
    }
}

std::string bytes_of(const raw_message& message)
{
    return to_stream(message);
}

std::string bytes_of(const shared_bytes& message)
{
    return message.str();
}

/// What `decode` accepts must survive being written and read again.
template <class Raw, class Message>
std::optional<Message> read_back(const Raw& raw, Message (*decode)(const Raw&), Raw (*encode)(const Message&))
{
    std::optional<Message> message;
    try
    {
        message = decode(raw);
    }
    catch (const protocol_error&)
    {
        return std::nullopt;
    }
    require(bytes_of(encode(decode(encode(*message)))) == bytes_of(encode(*message)));
    return message;
}

template <class Variant>
void read_back_as(const raw_message& raw)
{
    read_back(raw, codec::decode<Variant>, codec::encode<Variant>);
}

void read_as_record(shared_bytes bytes)
{
    try
    {
        take_record(bytes);
    }
    catch (const protocol_error&)
    {
        return;
    }
}

void read_as_any_message(const shared_bytes& bytes)
{
    read_back(bytes, to_rank::decode, to_rank::encode);
    read_back(bytes, from_rank::decode, from_rank::encode);
    const auto raw = from_stream(bytes);
    read_back(raw, to_agent::decode, to_agent::encode);
    read_back_as<to_background::message>(raw);
    read_back_as<from_background::message>(raw);
    read_back_as<event::any>(raw);
    const auto message = read_back(raw, from_agent::decode, from_agent::encode);
    if (const auto* chunk = message ? std::get_if<data_chunk>(&*message) : nullptr)
    {
        try
        {
            chunk_receiver().add(*chunk);
        }
        catch (const std::runtime_error&)
        {
            return;
        }
    }
}

/// Has no value for a message over the size limit.
std::optional<strings> split_in_pieces(std::string_view bytes, std::size_t piece)
{
    message_splitter splitter;
    strings messages;
    try
    {
        for (std::size_t at = 0; at < bytes.size(); at += piece)
        {
            for (const auto& message : splitter.feed(bytes.substr(at, piece)))
            {
                messages.push_back(message.str());
            }
        }
    }
    catch (const protocol_error&)
    {
        return std::nullopt;
    }
    return messages;
}
} // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size)
{
    const std::string_view bytes(data, size);
    const cell_sources sources{{"a", {.label = "cell", .text = "one\ntwo"}}};
    const auto frames = parse_stack(bytes);
    describe_place(frames, sources);
    describe_frames(frames, sources);

    read_as_record(shared_bytes(std::string(bytes)));
    const auto messages = split_in_pieces(bytes, size);
    require(messages == split_in_pieces(bytes, 1 + (size % 7)));
    for (const auto& message : messages.value_or(strings()))
    {
        read_as_any_message(shared_bytes(message));
    }
    return 0;
}
