// What the supervisor and a rank say to each other. `rank/messages.py` has the same types in Python.
// A message about a cell gives its number in `cell`, and an answer repeats the number of its `request`.
#pragma once

#include <map>
#include <optional>
#include <variant>

#include "messages/raw_message.hpp"
#include "text/strings.hpp"

namespace xdist::to_rank
{
/// `description` comes from the notebook, and only the rank reads it. `data_path` is empty for a cell without data.
/// `snapshot_path` has the user's modules as they were at the cell's start, and is empty on other machines.
/// A rank that `ranks=` leaves out is not `selected`: it takes the cell's names and runs nothing.
/// `owes_pulled` and `owes_gathered` say which names this rank has to bring back.
struct run_cell
{
    int cell = 0;
    std::string module;
    std::string data_path;
    std::string snapshot_path;
    bool selected = true;
    bool owes_pulled = false;
    bool owes_gathered = false;
    std::optional<int> trial;
    shared_bytes source;
    shared_bytes description;
    XDIST_MESSAGE("run_cell", cell, module, data_path, snapshot_path, selected, owes_pulled, owes_gathered, trial,
                  source, description)
};

/// The rank has been interrupted, and should now report whether it is `handling` that.
struct stopping
{
    int cell = 0;
    XDIST_MESSAGE("stopping", cell)
};

/// The rank is about to be ended, and should save its results as they are.
struct save
{
    int cell = 0;
    XDIST_MESSAGE("save", cell)
};

/// The cell has no more use for a fresh rank, which exits.
struct release
{
    int cell = 0;
    XDIST_MESSAGE("release", cell)
};

/// Answers a rank. For a `question`, no text means that the front end takes no input. For a `before_collective`, a text
/// is a refusal. An answer to `packed` lets the rank close the parcel, and a text says why the parcel did not arrive.
struct answer
{
    int request = 0;
    std::optional<std::string> text;
    XDIST_MESSAGE("answer", request, text)
};

/// The agent's own answer to `catch_up`.
struct caught_up
{
    int request = 0;
    XDIST_MESSAGE("caught_up", request)
};

struct report_position
{
    int cell = 0;
    XDIST_MESSAGE("report_position", cell)
};

/// Makes every collective that waits on or in this rank fail.
struct abort_collectives
{
    XDIST_MESSAGE("abort_collectives")
};

/// The rank waits in a collective that can never complete, and should fail with this `reason`.
struct give_up_waiting
{
    int cell = 0;
    std::string reason;
    XDIST_MESSAGE("give_up_waiting", cell, reason)
};

/// An idle rank of a group should run its exit handlers and exit.
struct shut_down
{
    XDIST_MESSAGE("shut_down")
};

/// The rank should wait at its first step that is at least as far as `steps` and `reports`, and leave any earlier step.
/// Answered by `at_step`. While the rank waits, a `run_cell` runs inside its current cell.
struct wait_at_step
{
    int request = 0;
    std::int64_t steps = 0;
    std::int64_t reports = 0;
    XDIST_MESSAGE("wait_at_step", request, steps, reports)
};

/// Ends a `wait_at_step`.
struct carry_on
{
    XDIST_MESSAGE("carry_on")
};

/// Answered by `steps_made`. The rank then passes no further step until it gets a `land_at`.
struct count_steps
{
    int request = 0;
    XDIST_MESSAGE("count_steps", request)
};

/// Once the rank has made that many steps, it autosaves as `round`. With round 0 it reports that it has `landed`, and
/// waits there to be interrupted. A `step` below 0 calls the landing off.
struct land_at
{
    std::int64_t step = 0;
    int round = 0;
    XDIST_MESSAGE("land_at", step, round)
};

/// Every rank has its autosave of this round, so earlier ones are of no more use.
struct drop_autosaves
{
    int cell = 0;
    int before_round = 0;
    XDIST_MESSAGE("drop_autosaves", cell, before_round)
};

/// From the agent: no supervisor will look after this rank any more, so it stops, saves and exits by itself.
/// A rank that `is_terminated` gets SIGTERM, and no interrupt. The rank also answers as to a `count_steps`.
struct rescue
{
    bool is_terminated = false;
    XDIST_MESSAGE("rescue", is_terminated)
};

/// The agent got this signal. The rank sends it to itself, unless it got the same one directly.
struct signalled
{
    int number = 0;
    XDIST_MESSAGE("signalled", number)
};

/// Answers `meet`. `texts` has a line for each rank that runs the cell. With a `refusal`, the ranks will never meet.
struct met
{
    int request = 0;
    std::string refusal;
    shared_bytes texts;
    XDIST_MESSAGE("met", request, refusal, texts)
};

/// Answers `claim`: the place of the first batch that the rank gets, and the items that all ranks have got through.
struct claimed
{
    int request = 0;
    std::int64_t first = 0;
    std::int64_t done = 0;
    std::int64_t failed = 0;
    XDIST_MESSAGE("claimed", request, first, done, failed)
};

struct passed_on
{
    int sender = 0;
    shared_bytes content;
    XDIST_MESSAGE("passed_on", sender, content)
};

/// A message for a widget or the debugger in the rank.
struct from_front_end
{
    std::string topic;
    shared_bytes content;
    XDIST_MESSAGE("from_front_end", topic, content)
};

using message = std::variant<run_cell, stopping, save, release, answer, caught_up, report_position, abort_collectives,
                             give_up_waiting, shut_down, wait_at_step, carry_on, count_steps, land_at, drop_autosaves,
                             rescue, signalled, met, claimed, passed_on, from_front_end>;
/// Encodes the message in the form for a byte stream.
shared_bytes encode(const message& typed);
/// Throws `protocol_error` for an unknown type, or a missing or wrong field.
message decode(const shared_bytes& bytes);
} // namespace xdist::to_rank

namespace xdist::from_rank
{
struct hello
{
    int version = protocol_version;
    XDIST_MESSAGE("hello", version)
};

/// The rank could not read a message.
struct bad_message
{
    std::string problem;
    XDIST_MESSAGE("bad_message", problem)
};

/// The agent answers once it has passed on all that came before, so that later output cannot overtake a display.
struct catch_up
{
    int request = 0;
    XDIST_MESSAGE("catch_up", request)
};

struct started
{
    int cell = 0;
    XDIST_MESSAGE("started", cell)
};

struct error
{
    int cell = 0;
    std::string summary;
    std::string traceback;
    std::string signature;
    int exit_code = 0;
    XDIST_MESSAGE("error", cell, summary, traceback, signature, exit_code)
};

/// A parcel is ready at `path`. The rank keeps the file open until the `answer`. `described` is the text of its
/// catalogue entry.
struct packed
{
    int cell = 0;
    int request = 0;
    std::string path;
    bool is_save = false;
    std::string described;
    XDIST_MESSAGE("packed", cell, request, path, is_save, described)
};

/// The last report on a cell, also after an `error`. `value` is the last expression's bundle, and `notes` are for
/// the notebook. A rank that `hosts_store` serves its peers' rendezvous, so it has to outlive their work. A rank that
/// `has_spare` copies of the pulled names still answers a `save`. `weights` is a digest of what it trained of those
/// names, which is empty unless they are worth a save.
struct finished
{
    int cell = 0;
    bool hosts_store = false;
    bool has_spare = false;
    shared_bytes value;
    shared_bytes notes;
    std::string weights;
    XDIST_MESSAGE("finished", cell, hosts_store, has_spare, value, notes, weights)
};

/// `updates` is the id of the display that this display replaces, or empty.
struct display
{
    int cell = 0;
    std::string updates;
    shared_bytes bundle;
    XDIST_MESSAGE("display", cell, updates, bundle)
};

struct clear_output
{
    int cell = 0;
    XDIST_MESSAGE("clear_output", cell)
};

struct notice
{
    int cell = 0;
    std::string text;
    XDIST_MESSAGE("notice", cell, text)
};

struct question
{
    int cell = 0;
    int request = 0;
    std::string prompt;
    bool password = false;
    XDIST_MESSAGE("question", cell, request, prompt, password)
};

/// An entry of torch's flight recorder. Its `number` counts the calls in its group, so the ranks' entries can be
/// matched.
struct recorded_collective
{
    /// The process group's name, and after a blank whatever else tells its sequence of calls from another.
    std::string group;
    int members = 0;
    std::int64_t number = 0;
    /// What has to be the same on every rank, such as "all_reduce(Float [3])".
    std::string call;
    bool is_done = false;
    /// When the call began, in microseconds, on the clock of the rank's machine.
    std::int64_t began_at = 0;
    /// Whether the call only queued work for a GPU, so that `began_at` says nothing of when the GPU came to it.
    bool is_queued = false;
    XDIST_FIELDS(group, members, number, call, is_done, began_at, is_queued)
};

/// `collective` stays the same while the rank stays in one collective call, and is empty outside any. `begun` has
/// the number of the rank's latest call in each of its groups, where that is known. After a position that `is_final`,
/// the rank makes no more calls in this cell.
struct position
{
    int cell = 0;
    std::string stack;
    std::string collective;
    std::vector<recorded_collective> recent;
    std::map<std::string, std::int64_t> begun;
    std::int64_t now = 0;
    bool is_final = false;
    XDIST_MESSAGE("position", cell, stack, collective, recent, begun, now, is_final)
};

/// Whether the rank is dealing with an interrupt, and whether it has long been in one collective meanwhile.
struct handling
{
    int cell = 0;
    bool is_handling = false;
    bool waits_for_peer = false;
    XDIST_MESSAGE("handling", cell, is_handling, waits_for_peer)
};

/// A rank sends `saving` for each part of a save.
struct saving
{
    int cell = 0;
    XDIST_MESSAGE("saving", cell)
};

/// Ends a save, whether or not there was anything to pack.
struct saved
{
    int cell = 0;
    XDIST_MESSAGE("saved", cell)
};

/// A background job's rank has the notebook's names.
struct loaded
{
    int cell = 0;
    XDIST_MESSAGE("loaded", cell)
};

/// How many optimizer steps the rank has made, and how many calls of `report` since the last step. `at_step` comes
/// again when the rank begins to wait.
struct at_step
{
    int request = 0;
    std::int64_t steps = 0;
    std::int64_t reports = 0;
    bool has_reported = false;
    bool is_waiting = false;
    XDIST_MESSAGE("at_step", request, steps, reports, has_reported, is_waiting)
};

/// A cell inside a job asks before each collective. `call` has to be the same on every rank.
struct before_collective
{
    int cell = 0;
    int request = 0;
    std::string call;
    XDIST_MESSAGE("before_collective", cell, request, call)
};

/// Calls of `report` that gave the same names. Each row is of doubles: its place among the rank's reports, its step,
/// and a number for each name.
struct metrics
{
    int cell = 0;
    strings names;
    shared_bytes rows;
    XDIST_MESSAGE("metrics", cell, names, rows)
};

/// The numbers among a trial's results, in words for the sweep's table.
struct gathered
{
    int cell = 0;
    std::string text;
    XDIST_MESSAGE("gathered", cell, text)
};

/// This rank's copy of a pulled model that seems to be trained on every rank. `layout` stands for its parameters' names
/// and shapes. `sums` has a double for each parameter, which is NaN for a parameter that this rank has not trained. For
/// data from the notebook, `layout` is empty, and `sums` is one digest, or NaN if the rank has not changed its copy.
struct replica
{
    int cell = 0;
    std::string name;
    std::string layout;
    shared_bytes sums;
    XDIST_MESSAGE("replica", cell, name, layout, sums)
};

/// The rank has made its first step in this cell, and so has something to lose. `has_peers` says that the rank is
/// in a process group with others.
struct training
{
    int cell = 0;
    bool has_peers = false;
    XDIST_MESSAGE("training", cell, has_peers)
};

/// The ranks may soon be ended without a warning, so they should autosave now.
struct save_soon
{
    int cell = 0;
    XDIST_MESSAGE("save_soon", cell)
};
/// `patience_ms` is how long two more steps may take. It is 0 if no steps are coming.
struct steps_made
{
    int request = 0;
    std::int64_t steps = 0;
    std::int64_t patience_ms = 0;
    XDIST_MESSAGE("steps_made", request, steps, patience_ms)
};

struct landed
{
    int cell = 0;
    XDIST_MESSAGE("landed", cell)
};

/// `step` is below 0 if the autosave failed. `pause_ms` is how long the training stood still for it.
struct autosaved
{
    int cell = 0;
    int round = 0;
    std::int64_t step = 0;
    std::int64_t pause_ms = 0;
    XDIST_MESSAGE("autosaved", cell, round, step, pause_ms)
};

/// The rank waits until each rank that runs the cell has sent a `meet`, and then gets all their texts. The first
/// meeting of a `map` `is_opening`.
struct meet
{
    int cell = 0;
    int request = 0;
    std::string text;
    bool is_opening = false;
    XDIST_MESSAGE("meet", cell, request, text, is_opening)
};

/// Asks for the next `count` batches of a `map`. `done` and `failed` are the rank's items since its last claim.
struct claim
{
    int cell = 0;
    int request = 0;
    std::int64_t count = 0;
    std::int64_t done = 0;
    std::int64_t failed = 0;
    XDIST_MESSAGE("claim", cell, request, count, done, failed)
};

/// Asks what the ranks decide about `topic`. The `answer` has the text of the first rank that asked.
struct propose
{
    int cell = 0;
    int request = 0;
    std::string topic;
    std::string text;
    XDIST_MESSAGE("propose", cell, request, topic, text)
};

/// Results of a `map` for ranks on other nodes, which get them as `passed_on`.
struct pass_on
{
    int cell = 0;
    std::vector<int> ranks;
    shared_bytes content;
    XDIST_MESSAGE("pass_on", cell, ranks, content)
};

/// Something that no two ranks should have in common, or with `needs_all` not all of them. If they do, `text` is said,
/// with their names in place of a leading {}. Ranks of one trial are compared, or with `is_of_trials` a sweep's trials.
/// Nothing is said while all of them have left `text` empty.
struct likeness
{
    int cell = 0;
    std::string key;
    std::string text;
    bool needs_all = false;
    bool is_of_trials = false;
    XDIST_MESSAGE("likeness", cell, key, text, needs_all, is_of_trials)
};

/// For a widget or the debugger in the notebook. The message belongs to no cell, and the core does not read it.
struct for_front_end
{
    std::string topic;
    shared_bytes content;
    XDIST_MESSAGE("for_front_end", topic, content)
};

using message = std::variant<hello, bad_message, catch_up, started, error, packed, finished, display, clear_output,
                             notice, question, position, handling, saving, saved, loaded, at_step, before_collective,
                             metrics, gathered, replica, training, save_soon, steps_made, landed, autosaved, meet,
                             claim, propose, pass_on, likeness, for_front_end>;
/// Encodes the message in the form for a byte stream.
shared_bytes encode(const message& typed);
/// Throws `protocol_error` for an unknown type, a missing or wrong field, or another version.
message decode(const shared_bytes& bytes);
} // namespace xdist::from_rank
