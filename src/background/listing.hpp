#pragma once

#include "plan/launch_plan.hpp"
#include "store/job_store.hpp"

namespace xdist
{
/// A table with a row for each job. A job that cannot be read says why in its own row.
std::string describe_jobs(const job_store& store);
/// One of running, done, failed, stopped, lost and unreadable.
std::string state_of(const stored_job& job);
/// One sentence on how a job that is no longer running has ended.
std::string describe_end(const stored_job& job);

/// The running jobs that use this machine's GPUs, with those GPUs. Never throws, since a broken store must not fail
/// other cells.
std::map<std::string, strings> gpus_of_running_jobs(const environment& variables, const std::string& folder);
/// A notice for each job in `gpus_of_jobs` that shares a GPU with the plan.
strings describe_shared_gpus(const launch_plan& plan, const std::map<std::string, strings>& gpus_of_jobs);
} // namespace xdist
