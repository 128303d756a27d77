#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "messages/shared_bytes.hpp"

namespace xdist
{
/// Raise this version, and its twin in Python, whenever a message changes. Agents and ranks give it in `hello`.
inline constexpr int protocol_version = 5;

/// A message as it travels: one line of JSON with its type and fields, and a frame for each field of bytes.
struct raw_message
{
    std::string header;
    std::vector<shared_bytes> frames;
};

/// The form for a byte stream: each frame's size and a space, the header, a newline, and then the frames.
std::string to_stream(const raw_message& message);
/// Throws `protocol_error` unless `bytes` is exactly one message in the form that `to_stream` writes.
raw_message from_stream(const shared_bytes& bytes);

/// Cuts a byte stream into whole messages, however it was split on the way.
class message_splitter
{
public:
    /// Returns the messages that `bytes` completes. Throws `protocol_error` for a message over the size limit.
    std::vector<shared_bytes> feed(std::string_view bytes);

private:
    std::string m_pending;
    /// How much of `m_pending` is known to hold no newline.
    std::size_t m_searched = 0;
};

/// Makes one visitor for `std::visit` out of several lambdas.
template <class... Cases>
struct overloaded : Cases... // NOLINT(misc-multiple-inheritance): the bases are lambdas.
{
    using Cases::operator()...;
};
template <class... Cases>
overloaded(Cases...) -> overloaded<Cases...>;
} // namespace xdist

/// Goes last in a message's struct, and gives its type and its fields.
#define XDIST_MESSAGE(name, ...)                                                                                       \
    static constexpr std::string_view type = name;                                                                     \
    XDIST_FIELDS(__VA_ARGS__)

/// Like XDIST_MESSAGE, for a struct that is a field of a message.
#define XDIST_FIELDS(...)                                                                                              \
    static constexpr const char* field_names = #__VA_ARGS__;                                                           \
    auto fields()                                                                                                      \
    {                                                                                                                  \
        return std::tie(__VA_ARGS__);                                                                                  \
    }                                                                                                                  \
    auto fields() const                                                                                                \
    {                                                                                                                  \
        return std::tie(__VA_ARGS__);                                                                                  \
    }
