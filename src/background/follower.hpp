#pragma once

#include "background/client.hpp"
#include "store/event_reader.hpp"

namespace xdist
{
/// Reads a background job from its first event to its outcome, whether it is running, held, stored or lost.
class job_follower
{
public:
    /// Throws `usage_error` if the job is damaged, or in a newer format.
    job_follower(stored_job job, event_reader::extent wanted);

    /// Adds new events, of which the very last is `ended`. Returns false if there are no more for now.
    bool read(std::vector<event::any>& events);
    bool has_ended() const { return m_ending.has_value(); }
    /// The job's error, which is empty while the job runs and after a success.
    stored_report error() const { return m_ending ? m_ending->report : stored_report(); }
    bool has_met_damage() const { return m_reader.has_met_damage() || !m_damage.empty(); }
    /// Loads the outcome, with its results, of a job that has ended.
    cell_outcome outcome() const;

    const stored_job& job() const { return m_job; }
    const job_facts& facts() const { return m_facts; }
    const cell_options& options() const { return m_options; }

private:
    bool read_events(const job_status& status, std::vector<event::any>& events);
    void end(const job_status& status, std::vector<event::any>& events);
    void note_tasks(const event::any& what);
    cell_outcome outcome_from_files(const std::string& headline) const;

    stored_job m_job;
    job_facts m_facts;
    cell_options m_options;
    event_reader m_reader;
    time_point m_ask_supervisor_at;
    bool m_has_told_of_disk = false;
    std::vector<task_status> m_tasks;
    std::optional<stored_ending> m_ending;
    /// Why the job's outcome cannot be read.
    std::string m_damage;
};
} // namespace xdist
