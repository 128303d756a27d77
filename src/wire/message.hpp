#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>
#include <zmq.hpp>

namespace xdist
{
using json = nlohmann::json;

/// What passes between the core and an agent: a JSON object with a "type", and a frame of raw bytes.
/// docs/architecture.md lists the types.
struct message
{
    json header;
    zmq::message_t body;

    message(json fields, std::string_view bytes = "") : header(std::move(fields)), body(bytes.data(), bytes.size()) {}
    message(json fields, zmq::message_t bytes) : header(std::move(fields)), body(std::move(bytes)) {}

    const std::string& type() const { return header.at("type").get_ref<const std::string&>(); }
};

/// One line of JSON. Invalid UTF-8 is replaced, not refused.
std::string encode(const json& header);
/// Reads a header, or a rank's report. Throws `protocol_error` unless it is an object with a "type".
json decode(std::string_view bytes);

/// Never blocks. False if the peer's queue is full, and then `outgoing` is untouched.
bool try_send(zmq::socket_t& socket, message& outgoing);
/// Never blocks. On a ROUTER socket, pass `sender` to learn the peer's identity.
std::optional<message> try_receive(zmq::socket_t& socket, std::string* sender = nullptr);
} // namespace xdist
