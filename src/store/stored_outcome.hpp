// How a cell ended, as records: one `ending`, then one for each task. The records name results that are kept elsewhere.
#pragma once

#include <functional>

#include "messages/raw_message.hpp"
#include "supervisor/cell/verdict.hpp"

namespace xdist
{
struct stored_report
{
    std::string headline;
    std::string details;
    int rank = -1;
    std::optional<int> exit_code;
    int signal = 0;
    std::string traceback;
    XDIST_FIELDS(headline, details, rank, exit_code, signal, traceback)
};

struct stored_ending
{
    verdict::ending how = verdict::ending::ok;
    stored_report report;
    time_point at;
    /// How many events and tasks were stored.
    std::uint64_t events = 0;
    std::uint64_t tasks = 0;
    XDIST_MESSAGE("ending", how, report, at, events, tasks)
};

/// Puts a parcel somewhere, and returns the name by which a `parcel_loader` finds it.
using parcel_saver = std::function<std::string(const parcel& handed_over)>;
/// Throws `std::runtime_error`, with words for the user.
using parcel_loader = std::function<std::shared_ptr<mapping>(const std::string& name)>;

stored_ending ending_of(const cell_outcome& outcome, time_point at, std::uint64_t events);
std::string to_records(const stored_ending& ending);
std::string to_records(stored_ending ending, const cell_outcome& outcome, const parcel_saver& save);

/// `read_ending` and `read_outcome` throw `protocol_error` if the records are damaged.
stored_ending read_ending(shared_bytes& records);
cell_outcome read_outcome(shared_bytes records, const parcel_loader& load);
/// A parcel that cannot be loaded fails its task and the cell, and costs no other task its results.
void load_parcels(task_outcome& owner, int attempt, const std::string& results, const strings& saves,
                  const parcel_loader& load, cell_outcome& outcome);
} // namespace xdist
