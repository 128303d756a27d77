#pragma once

#include <cstdint>
#include <map>

#include "messages/raw_message.hpp"
#include "platform/time.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// One thing that a run has left: what one rank handed over or saved at one moment, or the batches of a `map`.
struct entry
{
    enum class kind : std::uint8_t
    {
        results,
        /// The save of a rank that failed, or was stopped or ended.
        cut_short,
        /// What a cell that succeeded had trained and not pulled.
        unpulled,
        /// The save of a model that the cell was about to let go of.
        released,
        autosave,
        /// A group's own copy of a value that the notebook replaced.
        replaced,
        batches,
        profile,
        /// What a loop had changed by one of its turns, or by its end.
        resume_point,
        /// Says that the rank's work with `resume=on` is done, and keeps the points that it `needs`.
        finished
    };
    /// Where the bytes are. Of two entries with one id, the one whose place comes first here is used.
    enum class place : std::uint8_t
    {
        memory,
        /// `index` is the blob that lists the others.
        blobs,
        /// `index` is a blob that holds a whole parcel.
        one_blob,
        /// `file` is a parcel of format 1 or 2, or a map's folder.
        own_file,
        /// The rank only told of its save, which lies in the store of its own machine.
        elsewhere
    };

    std::string id;
    kind what = kind::results;
    place where = place::blobs;
    std::string index;

    int attempt = 0;
    /// As in events: the rank or a sweep's trial, and the rank within that trial.
    int task = 0;
    int member = 0;
    bool is_of_trial = false;
    /// How many ranks trained together.
    int ranks = 1;
    /// Counts the run's autosaves. It is 0 for any other entry.
    int round = 0;
    std::int64_t step = 0;
    /// How long the cell had run.
    std::int64_t milliseconds = 0;
    time_point at;

    /// The variables that are worth keeping. `asked`, `gathered` and `trained` are among them.
    strings names;
    strings asked;
    strings gathered;
    /// The variables that the training changed.
    strings trained;
    /// Counters and the like, which only come along.
    strings small_names;
    /// The small names that have changed since the first step. The others are as the cell set them up.
    strings changed;
    /// Sentences for the user, on what could not be saved.
    strings remarks;

    /// Whether the other ranks' entries of the same step hold parts of the values.
    bool is_sharded = false;
    /// The names of a sharded entry that need no other rank's, as a model beside its sharded optimizer.
    strings unsharded;
    /// Whether an optimizer may have changed only some of its parameters.
    bool is_mid_step = false;
    /// Digests of the stepped tensors after their first step, and now. Ranks that train one model have equal ones.
    std::string first_weights;
    std::string weights;
    /// By name, digests of the tensors in values that changed without a step, such as a moving average.
    std::map<std::string, std::uint64_t> digests;
    /// A resume point's place in the cell, which only Python reads, and the ids of the points that lead up to it.
    std::string position;
    strings needs;
    XDIST_MESSAGE("entry", id, what, where, index, attempt, task, member, is_of_trial, ranks, round, step, milliseconds,
                  at, names, asked, gathered, trained, small_names, changed, remarks, is_sharded, unsharded,
                  is_mid_step, first_weights, weights, digests, position, needs)

    /// The fields below are filled in as the entry is read. `damage` is empty unless its record cannot be read.
    std::string file;
    std::string damage;
    /// The names that some notebook has bound from this entry.
    strings bound;
    /// An autosave of a run that went on to succeed.
    bool is_outdated = false;
};

inline bool is_of_resuming(const entry& saved)
{
    return saved.what == entry::kind::resume_point || saved.what == entry::kind::finished;
}

/// The form in which an entry travels, and the header of its stored record.
std::string text_of(const entry& described);
/// Throws `protocol_error`.
entry entry_in(const std::string& text);
} // namespace xdist
