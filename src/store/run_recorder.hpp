#pragma once

#include "events/event_log.hpp"
#include "store/event_writer.hpp"
#include "store/job_store.hpp"

namespace xdist
{
/// Stores how a foreground cell ended. Its parcels are not named there, since the notebook decides which to keep.
void save_ending(const stored_job& run, cell_outcome outcome, std::uint64_t events);

/// Reads a foreground cell's events, and gives the run a folder once it matters. Until then it writes nothing.
/// A store that cannot be written never fails the cell. Only one thread at a time may use a recorder.
class run_recorder
{
public:
    run_recorder(event_log& events, const cell_request& request);

    /// `results` are those that have arrived since the last call.
    void catch_up(std::vector<parcel> results = {});
    /// Returns the run's folder, if the run matters.
    std::optional<stored_job> finish(const cell_outcome& outcome);

private:
    void hold(event::any what);
    bool matters() const;
    void open();
    void save_results();
    void try_to(const std::function<void()>& write);

    event_log& m_events;
    event_log::cursor m_cursor;
    std::optional<job_store> m_store;
    std::string m_id;
    job_facts m_facts;
    bool m_is_remote;
    bool m_resumes;
    time_point m_launched_at = never;
    bool m_has_numbers = false;
    /// The events so far, while there is no folder. An entry without a value stands for output that was left out.
    std::vector<std::optional<event::any>> m_held;
    std::size_t m_held_bytes = 0;
    std::vector<parcel> m_unsaved;
    time_point m_open_at;
    bool m_has_complained = false;

    std::optional<stored_job> m_run;
    descriptor m_lock;
    std::optional<event_writer> m_writer;
};
} // namespace xdist
