#pragma once

#include "background/messages.hpp"
#include "job/job.hpp"
#include "store/event_writer.hpp"
#include "store/job_store.hpp"
#include "view/log_writer.hpp"

namespace xdist
{
/// Runs a background job in the job's own process, and stores its events and its outcome.
class job_runner
{
public:
    /// Claims the job's name and starts the agents. An exception leaves nothing behind.
    job_runner(const to_background::cell& sent, const std::string& agent_program);

    /// Returns once the job has ended and is stored, or nobody wants its outcome any more.
    void run();

    /// Any thread may use the methods below.
    job& worker() { return *m_job; }
    const descriptor& listener() const { return m_listener; }
    const descriptor& lock() const { return m_lock; }
    from_background::unwritten unwritten(std::uint64_t first) const;
    /// Returns nothing unless the job has ended and could not be stored.
    std::optional<std::pair<stored_ending, cell_outcome>> outcome() const;
    void drop_outcome() { m_is_dropped.set(); }

private:
    void take(const event::any& what);
    void save_new_results();
    std::string save_once(const parcel& handed_over);
    void save_outcome(const stored_ending& ending);
    bool try_to(const std::function<void()>& write);

    job_store m_store;
    std::unique_ptr<stored_job> m_stored;
    descriptor m_lock;
    descriptor m_listener;
    std::unique_ptr<job> m_job;
    std::shared_ptr<event_log> m_events;
    std::unique_ptr<event_log::cursor> m_cursor;
    std::optional<log_writer> m_logs;
    /// How many of the job's parcels have been dealt with, and the files of the stored parcels, by label.
    std::size_t m_parcels_seen = 0;
    std::deque<parcel> m_unsaved;
    time_point m_save_results_at;
    std::map<std::string, std::string> m_files;
    wakeup m_is_dropped;

    /// Guards the members below, which only the thread in `run` changes.
    mutable std::mutex m_guard;
    std::unique_ptr<event_writer> m_writer;
    std::string m_problem;
    cell_outcome m_outcome;
    /// The job's ending, which is set once storing the outcome has failed.
    std::optional<stored_ending> m_held;
};
} // namespace xdist
