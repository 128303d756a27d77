#pragma once

#include "events/event_log.hpp"
#include "supervisor/cell/policy.hpp"
#include "supervisor/job_tables.hpp"
#include "supervisor/nodes/data_transfer.hpp"

namespace xdist
{
/// What the parts of one cell share: its preparation, its attempts and their trials.
struct cell_context
{
    cell_context(int cell_number, cell_request wanted, std::shared_ptr<event_log> events, const job_tables& tables)
        : number(cell_number), request(std::move(wanted)), rules(policy_for(request.options)), log(std::move(events)),
          job(tables), transfer(tables.nodes, tables.relay, tables.outgoing)
    {
    }

    /// Whether readers see a task for each trial, as in a sweep, or one for each rank of the only trial.
    bool shows_trials() const { return !request.items.empty(); }
    std::size_t trial_count() const { return shows_trials() ? request.items.size() : 1; }
    int ranks_in_trial() const { return shows_trials() ? request.options.per_trial : job.nodes.slot_count(); }
    int shown_count() const { return shows_trials() ? static_cast<int>(trial_count()) : ranks_in_trial(); }

    /// Each text is shown once, since every rank tends to say the same.
    void notice(const std::string& text)
    {
        if (!text.empty() && noticed.insert(text).second)
        {
            log->append(event::notice{text});
        }
    }

    int number;
    cell_request request;
    const policy& rules;
    std::shared_ptr<event_log> log;
    job_tables job;
    data_transfer transfer;
    result_set results;
    /// Counts the restarts so far.
    int attempt = 0;
    /// Counts the failures of this attempt, which gives each failure its `order`.
    int failures = 0;
    std::set<std::string> noticed;
};
} // namespace xdist
