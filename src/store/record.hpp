// The unit of a job's events and outcome: one numbered message behind a checksum. docs/runs.md has the
// format.
#pragma once

#include "events/events.hpp"
#include "messages/codec.hpp"

namespace xdist
{
// The enums are stored by name, so that their values can be reordered.
NLOHMANN_JSON_SERIALIZE_ENUM(task_status::phase, {{task_status::phase::waiting, "waiting"},
                                                  {task_status::phase::starting, "starting"},
                                                  {task_status::phase::running, "running"},
                                                  {task_status::phase::done, "done"},
                                                  {task_status::phase::failed, "failed"},
                                                  {task_status::phase::stopped, "stopped"}})
NLOHMANN_JSON_SERIALIZE_ENUM(task_status::stop_response,
                             {{task_status::stop_response::not_asked, "not_asked"},
                              {task_status::stop_response::asked, "asked"},
                              {task_status::stop_response::handling, "handling"},
                              {task_status::stop_response::handling_but_waiting, "handling_but_waiting"}})

/// CRC-32, as eight hexadecimal digits.
std::string checksum_of(std::string_view bytes);

struct record
{
    std::uint64_t number = 0;
    raw_message message;
};

std::string to_record(std::uint64_t number, const raw_message& message);
/// Takes the first record off `bytes`, or nothing if that record is incomplete. Throws `protocol_error` for damage.
std::optional<record> take_record(shared_bytes& bytes);

/// Takes the first record off `records`, as a message of that type. Throws `protocol_error`.
template <class Message>
Message take_message(shared_bytes& records)
{
    const auto one = take_record(records);
    if (!one)
    {
        throw protocol_error("it is cut short");
    }
    return std::get<Message>(codec::decode<std::variant<Message>>(one->message));
}

std::string to_record(std::uint64_t number, const event::any& what);
/// Throws `protocol_error`.
event::any event_in(const record& stored);
} // namespace xdist
