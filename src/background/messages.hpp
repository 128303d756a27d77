// What a kernel and a background job's supervisor say to each other. The two may be of different builds, so only `cell`
// has a version: the other messages belong to the stored format, and let any later build follow and stop a job.
#pragma once

#include <variant>

#include "messages/rank_messages.hpp"
#include "supervisor/request.hpp"

namespace xdist::to_background
{
/// The job's own cell when it comes on the supervisor's standard input, and later a cell with `into=`.
/// Answered by `accepted` or `refused`. For an inner cell, `events` and then an `outcome` follow.
struct cell
{
    int version = protocol_version;
    std::vector<std::pair<std::string, std::string>> options;
    strings command;
    std::string why_cold;
    import_plan imports;
    strings templates;
    installation notebook;
    environment carried;
    strings survey_command;
    std::string module;
    std::string data_path;
    std::string snapshot_path;
    /// Each file's label and text.
    std::map<std::string, std::pair<std::string, std::string>> sources;
    strings items;
    std::string notes;
    std::string store;
    shared_bytes source;
    shared_bytes description;
    shared_bytes manifest;
    shared_bytes files;
    XDIST_MESSAGE("cell", version, options, command, why_cold, imports, templates, notebook, carried, survey_command,
                  module, data_path, snapshot_path, sources, items, notes, store, source, description, manifest, files)
};

/// `interrupt` and `answer` are for the inner cell of their connection.
struct interrupt
{
    XDIST_MESSAGE("interrupt")
};

struct answer
{
    int task = 0;
    int request = 0;
    std::optional<std::string> text;
    XDIST_MESSAGE("answer", task, request, text)
};

/// A Stop for the job. Answered by `accepted`.
struct stop
{
    XDIST_MESSAGE("stop")
};

/// Answered by `unwritten`, with the events from number `first` on.
struct read_unwritten
{
    std::uint64_t first = 0;
    XDIST_MESSAGE("read_unwritten", first)
};

/// `read_outcome`, which `outcome` answers, and `drop_outcome` are for a job that has ended and could not be stored.
struct read_outcome
{
    XDIST_MESSAGE("read_outcome")
};

struct drop_outcome
{
    XDIST_MESSAGE("drop_outcome")
};

using message = std::variant<cell, interrupt, answer, stop, read_unwritten, read_outcome, drop_outcome>;

cell from_request(const cell_request& request);
/// The sender's shared memory must stay open until this function returns.
cell_request to_request(const cell& sent);
} // namespace xdist::to_background

namespace xdist::from_background
{
struct accepted
{
    XDIST_MESSAGE("accepted")
};

struct refused
{
    std::string why;
    XDIST_MESSAGE("refused", why)
};

struct events
{
    shared_bytes records;
    XDIST_MESSAGE("events", records)
};

/// What the disk has not taken. `ending` has a record once the job has ended, and `problem` says what the disk said.
struct unwritten
{
    std::string problem;
    shared_bytes records;
    shared_bytes ending;
    XDIST_MESSAGE("unwritten", problem, records, ending)
};

/// The records are in the shared memory at `path`, and name their parcels by such paths. Every path stays valid for as
/// long as the connection lasts.
struct outcome
{
    std::string path;
    XDIST_MESSAGE("outcome", path)
};

using message = std::variant<accepted, refused, events, unwritten, outcome>;
} // namespace xdist::from_background
