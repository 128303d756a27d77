// What a kernel or a terminal does to a background job, apart from reading its events.
#pragma once

#include "background/connection.hpp"
#include "store/job_store.hpp"

namespace xdist
{
struct job_status
{
    enum class phase : std::uint8_t
    {
        running,
        /// The job has ended, and its supervisor keeps the outcome in memory because the disk does not take it.
        held,
        stored,
        /// The job's supervisor is gone, and has left no outcome.
        lost
    };

    phase state = phase::running;
    /// The outcome's records, which start with an `ending`, for a job that is held or stored.
    shared_bytes outcome;
    std::string disk_problem;
    shared_bytes unwritten_events;
};

/// With `first_event`, also asks the supervisor what the disk has not taken. Otherwise a held job counts as running.
job_status status_of(const stored_job& job, std::optional<std::uint64_t> first_event);
job_status status_of(const stored_job& job);
std::string describe_loss(const stored_job& job);

/// Throws `usage_error` unless a new job may have the name. The supervisor checks again, but an early refusal saves
/// packing the job's data.
void check_name_is_free(const job_store& store, const std::string& name);
/// Returns once the job's supervisor has the request and its data. Throws `usage_error` if the job is refused.
void start_background_job(const cell_request& request, const fs::path& agent_program);
/// Throws `usage_error` if the supervisor cannot be reached.
job_connection connect_to(const stored_job& job);
/// Throws `usage_error` for a refusal, and if no answer comes.
from_background::message await_answer(job_connection& link, const std::string& job_name, time_point deadline);
/// Maps an outcome that the supervisor offers.
cell_outcome take_offered(const from_background::outcome& offered);

/// Does not wait for the job to end. A second call hurries the ranks, and a third kills them.
void ask_to_stop(const stored_job& job);
void forget_job(const job_store& store, const std::string& name);
} // namespace xdist
