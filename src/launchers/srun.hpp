#pragma once

#include "options/cell_options.hpp"

namespace xdist
{
/// srun with our flags and the user's, ready for the program to be appended: one task on each node.
/// Throws `usage_error` if there is no srun, or a flag would break that shape.
strings srun_command(const cell_options& options, const environment& variables);
/// The notebook's variables, without those from its own Slurm job or step, which srun would read as options.
environment srun_variables(const cell_options& options, environment variables);
/// The id in srun's "job 12 queued and waiting for resources", or nothing.
std::string queued_job(std::string_view srun_output);
/// One line on why a job ended unasked, from what srun printed.
std::string why_srun_ended(std::string_view srun_output);
/// The cause if srun, while it still runs, has reported a lost task or node. Empty until the cause is known.
std::string loss_reported_by_srun(std::string_view srun_output);
/// squeue's word for why a job waits. Takes at most a second, and is empty if squeue fails.
std::string queue_reason(const std::string& job, const environment& variables);
/// Cancels the job with scancel, which gets at most two seconds.
void cancel_job(const std::string& job, const environment& variables);
} // namespace xdist
