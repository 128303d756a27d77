// What the supervisor and its agents say to each other. An answer repeats the number of its `request`.
#pragma once

#include <map>
#include <variant>

#include "devices/inventory.hpp"
#include "messages/raw_message.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// One piece of a cell's data or of a rank's results, between machines. Chunks go in both directions.
struct data_chunk
{
    int request = 0;
    std::uint64_t offset = 0;
    std::uint64_t total = 0;
    shared_bytes bytes;
    XDIST_MESSAGE("data_chunk", request, offset, total, bytes)
};

/// What a process writes to, besides its messages.
enum class process_stream : std::uint8_t
{
    out,
    err,
    stack_dumps
};
NLOHMANN_JSON_SERIALIZE_ENUM(process_stream,
                             {{process_stream::out, 0}, {process_stream::err, 1}, {process_stream::stack_dumps, 2}})

/// Where one machine has its Python, and our package with its programs.
struct installation
{
    std::string python;
    std::string package;
    XDIST_FIELDS(python, package)
};

/// What a template imports before it forks a rank. An entry is "module" or "module:name".
struct import_plan
{
    /// What the notebook has imported, in order.
    strings followed;
    /// What a cold rank would import before any of the user's code, in order.
    strings wanted;
    XDIST_FIELDS(followed, wanted)
};
} // namespace xdist

namespace xdist::to_agent
{
struct welcome
{
    int version = protocol_version;
    /// How long a remote agent goes on without a message.
    int patience_seconds = 0;
    XDIST_MESSAGE("welcome", version, patience_seconds)
};

struct reserve_ports
{
    int request = 0;
    int count = 0;
    XDIST_MESSAGE("reserve_ports", request, count)
};

struct spawn
{
    int process = 0;
    strings command;
    environment variables;
    /// The socket of the template that forks the process. Without a template there, the process starts cold, unless the
    /// agent may start a template for the slot.
    std::string template_path;
    bool may_start_template = false;
    int slot = 0;
    import_plan imports;
    bool outlives_kernel = false;
    XDIST_MESSAGE("spawn", process, command, variables, template_path, may_start_template, slot, imports,
                  outlives_kernel)
};

/// Like `tell`, for a `to_rank::run_cell`. The agent first writes the cell's file and adds the path of its data. `data`
/// is the request that brought the data, or 0.
struct begin_cell
{
    std::vector<int> processes;
    int data = 0;
    int grace_seconds = 0;
    shared_bytes order;
    XDIST_MESSAGE("begin_cell", processes, data, grace_seconds, order)
};

/// Passes a message on to ranks, unchanged.
struct tell
{
    std::vector<int> processes;
    shared_bytes order;
    XDIST_MESSAGE("tell", processes, order)
};

struct send_signal
{
    std::vector<int> processes;
    int number = 0;
    XDIST_MESSAGE("send_signal", processes, number)
};

/// Answered by `data_chunk`s, or by `fetch_failed`.
struct fetch
{
    int request = 0;
    std::string path;
    XDIST_MESSAGE("fetch", request, path)
};

struct drop_data
{
    int request = 0;
    XDIST_MESSAGE("drop_data", request)
};

/// Tells an agent to listen for another agent, which will pass data on to it. Answered by `relay_opened`.
struct open_relay
{
    XDIST_MESSAGE("open_relay")
};

/// Has an agent pass each `data_chunk` on to `endpoint`. Answered by `relay_state`, and again if the link is lost.
struct relay_to
{
    std::string endpoint;
    std::string credentials;
    XDIST_MESSAGE("relay_to", endpoint, credentials)
};

struct measure_memory
{
    XDIST_MESSAGE("measure_memory")
};

struct heartbeat
{
    XDIST_MESSAGE("heartbeat")
};

/// The job cannot go on. The agent lets its ranks save, and then ends.
struct wind_down
{
    XDIST_MESSAGE("wind_down")
};

struct stop
{
    XDIST_MESSAGE("stop")
};

using message = std::variant<welcome, reserve_ports, spawn, begin_cell, tell, send_signal, data_chunk, fetch, drop_data,
                             open_relay, relay_to, measure_memory, heartbeat, wind_down, stop>;
raw_message encode(const message& typed);
/// Throws `protocol_error` for an unknown type, a missing or wrong field, or another version.
message decode(const raw_message& raw);
} // namespace xdist::to_agent

namespace xdist::from_agent
{
/// An agent on the supervisor's own machine gives only its name.
struct hello
{
    int version = protocol_version;
    std::string name;
    int cpus = 0;
    inventory devices;
    /// Where other nodes reach this node, and through which interface. An empty address means the sender's address.
    std::string address;
    std::string interface;
    /// The node's own installation. Empty if the node uses the notebook's installation.
    installation installed;
    /// The names of the variables that the agent's processes inherit.
    strings variables;
    XDIST_MESSAGE("hello", version, name, cpus, devices, address, interface, installed, variables)
};

struct heartbeat
{
    XDIST_MESSAGE("heartbeat")
};

struct ports
{
    int request = 0;
    std::vector<int> numbers;
    XDIST_MESSAGE("ports", request, numbers)
};

struct spawned
{
    int process = 0;
    int pid = 0;
    XDIST_MESSAGE("spawned", process, pid)
};

struct output
{
    int process = 0;
    process_stream stream = process_stream::out;
    shared_bytes bytes;
    XDIST_MESSAGE("output", process, stream, bytes)
};

/// A rank's message, as the rank wrote it.
struct report
{
    int process = 0;
    shared_bytes bytes;
    XDIST_MESSAGE("report", process, bytes)
};

/// `error` says why the process could not be started.
struct exited
{
    int process = 0;
    int code = 0;
    int signal = 0;
    bool out_of_memory = false;
    std::string error;
    XDIST_MESSAGE("exited", process, code, signal, out_of_memory, error)
};

struct fetch_failed
{
    int request = 0;
    std::string error;
    XDIST_MESSAGE("fetch_failed", request, error)
};

struct relay_opened
{
    std::string port;
    std::string credentials;
    XDIST_MESSAGE("relay_opened", port, credentials)
};

struct relay_state
{
    bool is_up = false;
    XDIST_MESSAGE("relay_state", is_up)
};

/// The node's processes can now open the data at `path`.
struct data_arrived
{
    int request = 0;
    std::string path;
    XDIST_MESSAGE("data_arrived", request, path)
};

/// The node has no room for the data, and ignores the rest of its chunks.
struct data_refused
{
    int request = 0;
    std::string error;
    XDIST_MESSAGE("data_refused", request, error)
};

/// The agent was told to end by someone else, and first lets its ranks save.
struct winding_down
{
    XDIST_MESSAGE("winding_down")
};

struct memory_use
{
    std::map<int, std::uint64_t> by_process;
    inventory devices;
    XDIST_MESSAGE("memory_use", by_process, devices)
};

using message = std::variant<hello, heartbeat, ports, spawned, output, report, exited, data_chunk, fetch_failed,
                             relay_opened, relay_state, data_arrived, data_refused, winding_down, memory_use>;
raw_message encode(const message& typed);
/// Throws `protocol_error` for an unknown type, a missing or wrong field, or another version.
message decode(const raw_message& raw);
} // namespace xdist::from_agent
