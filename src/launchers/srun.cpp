#include "launchers/srun.hpp"

#include <algorithm>
#include <array>

#include "errors.hpp"
#include "platform/process.hpp"

namespace xdist
{
namespace
{
bool reports_lost_task(const std::string& line)
{
    return contains(line, "error") && (contains(line, ": task") || contains(line, "Node failure"));
}

bool reports_cancellation(const std::string& line)
{
    return contains(line, " CANCELLED AT ") || contains(line, "Job step aborted") || contains(line, "ended by SIGTERM");
}

void refuse_own_flags(const strings& flags)
{
    constexpr std::array long_flags{"--nodes", "--ntasks", "--ntasks-per-node", "--ntasks-per-gpu",
                                    "--input", "--pty",    "--multi-prog"};
    for (const auto& flag : flags)
    {
        const auto name = flag.substr(0, flag.find('='));
        if (std::ranges::find(long_flags, name) != long_flags.end() || name.starts_with("-N") ||
            name.starts_with("-n") || name.starts_with("-i"))
        {
            throw usage_error(fmt::format(
                "slurm= cannot hold {}: srun starts one agent a node, and nodes= and nprocs= set the sizes", name));
        }
    }
}

bool is_in_job(const environment& variables)
{
    return variables.contains("SLURM_JOB_ID");
}

void check_fits_allocation(const cell_options& options, const environment& variables)
{
    const auto has = to_integer(lookup(variables, "SLURM_JOB_NUM_NODES").value_or(""));
    if (has && options.nodes.value_or(1) > *has)
    {
        throw usage_error(fmt::format("nodes={} is more than the {} of the Slurm job that the notebook runs in; add "
                                      "allocation=new to ask for another job",
                                      options.nodes.value_or(1), counted(static_cast<std::size_t>(*has), "node")));
    }
    if (std::ranges::any_of(options.slurm, [](const std::string& flag) { return flag.starts_with("--exclusive"); }))
    {
        throw usage_error("--exclusive cannot hold inside the Slurm job that the notebook runs in; add allocation=new");
    }
}

/// Slurm gives a step that names no GPUs the job's number for each task, and our one task needs all of its node's.
/// It is 0 if the job has no such number.
std::int64_t gpus_of_one_task(const cell_options& options, const environment& variables)
{
    const auto names_gpus = [](const std::string& flag)
    { return flag.starts_with("--gpus") || flag.starts_with("--gres") || flag.starts_with("-G"); };
    const bool is_by_task = variables.contains("SLURM_GPUS_PER_TASK") ||
                            contains(lookup(variables, "SLURM_TRES_PER_TASK").value_or(""), "gpu");
    if (!is_by_task || std::ranges::any_of(options.slurm, names_gpus))
    {
        return 0;
    }
    // Inside a step, the first variable counts only that step's.
    const auto of_job = lookup(variables, "SLURM_JOB_GPUS");
    return std::max(to_integer(lookup(variables, "SLURM_GPUS_ON_NODE").value_or("")).value_or(0),
                    of_job ? std::ssize(split(*of_job, ',')) : 0);
}
} // namespace

environment srun_variables(const cell_options& options, environment variables)
{
    // These variables may describe just the notebook's step. Our step is one task a node, with all the job has there.
    static const strings of_task{
        "SLURM_CPU_BIND",      "SLURM_MEM_BIND",     "SLURM_GPU_BIND",      "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK",
        "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS",    "SLURM_NPROCS",
        "SLURM_DISTRIBUTION",  "SLURM_NNODES",       "SLURM_JOB_NODELIST",  "SLURM_EXACT",     "SLURM_EXCLUSIVE"};
    static const strings of_job{"SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_"};
    // Sites and users set these variables, and no job does, so they are kept.
    static const strings settings{"SLURM_CONF",      "SLURM_JWT",         "SLURM_CLUSTERS",
                                  "SLURM_ACCOUNT",   "SLURM_PARTITION",   "SLURM_QOS",
                                  "SLURM_TIMELIMIT", "SLURM_RESERVATION", "SLURM_CONSTRAINT"};
    if (is_in_job(variables))
    {
        std::erase_if(variables,
                      [&](const auto& entry)
                      {
                          const auto begins_it = [&](const std::string& start)
                          { return entry.first.starts_with(start); };
                          return std::ranges::any_of(options.new_allocation ? of_job : of_task, begins_it) &&
                                 std::ranges::none_of(settings, begins_it);
                      });
    }
    return variables;
}

strings srun_command(const cell_options& options, const environment& variables)
{
    refuse_own_flags(options.slurm);
    const auto srun = find_program("srun", variables);
    if (!srun)
    {
        throw usage_error("nodes= and slurm= need Slurm's srun, which is not on PATH");
    }
    // The flags are explicit, because srun reads an enclosing job's variables as options.
    const auto nodes = options.nodes.value_or(1);
    strings command{*srun, fmt::format("--nodes={}", nodes), fmt::format("--ntasks={}", nodes), "--ntasks-per-node=1",
                    // The other nodes' ranks save before they end.
                    "--kill-on-bad-exit=0", "--no-kill", "--input=all", "--export=ALL", "--job-name=xeus-distributed"};
    if (is_in_job(variables) && !options.new_allocation)
    {
        check_fits_allocation(options, variables);
        // Without --overlap, a step waits for the CPUs of the step that runs the notebook.
        command.emplace_back("--overlap");
        if (const auto gpus = gpus_of_one_task(options, variables); gpus > 0)
        {
            command.push_back(fmt::format("--gpus-per-node={}", gpus));
        }
    }
    else if (options.nprocs &&
             std::ranges::none_of(
                 options.slurm, [](const std::string& flag)
                 { return flag.starts_with("-c") || flag.starts_with("--cpus") || flag == "--exclusive"; }))
    {
        // Slurm's default is one CPU for a task, and all of a node's ranks are in our one task.
        command.push_back(fmt::format("--cpus-per-task={}", *options.nprocs * options.per_trial));
    }
    command.insert(command.end(), options.slurm.begin(), options.slurm.end());
    return command;
}

std::string queued_job(std::string_view srun_output)
{
    const auto end = srun_output.find(" queued and waiting");
    if (end == std::string_view::npos || contains(srun_output, "has been allocated resources"))
    {
        return "";
    }
    const auto before = srun_output.substr(0, end);
    const auto id = before.substr(before.rfind(' ') + 1);
    return to_integer(id) ? std::string(id) : "";
}

std::string why_srun_ended(std::string_view srun_output)
{
    const auto lines = split(srun_output, '\n');
    const auto line_with = [&](std::string_view sign)
    {
        const auto found = std::ranges::find_if(lines, [&](const std::string& line) { return contains(line, sign); });
        return found == lines.end() ? "" : *found;
    };
    // The most telling signs come first: one cause sets off the later messages too.
    constexpr std::array causes{std::pair("DUE TO TIME LIMIT", "the Slurm job reached its time limit"),
                                std::pair("DUE TO NODE FAILURE", "a node of the Slurm job failed"),
                                std::pair("DUE TO PREEMPTION", "the Slurm job was preempted"),
                                std::pair("cannot reach the notebook", "a node cannot reach the notebook"),
                                std::pair("execve()", "a node lacks the environment; name its Python with python="),
                                std::pair("No module named", "a node lacks the notebook's version of xeus-distributed"),
                                std::pair("has been revoked", "the Slurm job was cancelled in the queue")};
    for (const auto& [sign, cause] : causes)
    {
        if (const auto line = line_with(sign); !line.empty())
        {
            return fmt::format("{} ({})", cause, line);
        }
    }
    // The step is also cancelled after a task has died, so whichever came first is the cause. A node's line about the
    // cancellation can arrive after its effects on another node.
    const auto cancellation = line_with(" CANCELLED AT ");
    for (const auto& line : lines)
    {
        if (!cancellation.empty() && reports_cancellation(line))
        {
            return fmt::format("the Slurm job was cancelled ({})", cancellation);
        }
        if (reports_lost_task(line))
        {
            return fmt::format("a node's agent was lost ({})", line);
        }
    }
    const auto error = line_with("error");
    return "srun ended: " + (error.empty() ? lines.front() : error);
}

std::string loss_reported_by_srun(std::string_view srun_output)
{
    const auto lines = split(srun_output, '\n');
    const auto lost_task = std::ranges::find_if(lines, reports_lost_task);
    // Tasks also end because their job was cancelled, and the line that says why may still be on its way.
    const bool awaits_reason =
        std::any_of(lines.begin(), lost_task, reports_cancellation) && !contains(srun_output, " CANCELLED AT ");
    return lost_task != lines.end() && !awaits_reason ? why_srun_ended(srun_output) : "";
}

std::string queue_reason(const std::string& job, const environment& variables)
{
    const auto squeue = find_program("squeue", variables).value_or("squeue");
    try
    {
        return std::string(
            trim(output_of({squeue, "--noheader", "--jobs=" + job, "--format=%r"}, variables, clock::now() + 1s)));
    }
    catch (const std::system_error&)
    {
        return "";
    }
}

void cancel_job(const std::string& job, const environment& variables)
{
    if (const auto scancel = find_program("scancel", variables); scancel && to_integer(job))
    {
        output_of({*scancel, job}, variables, clock::now() + 2s);
    }
}
} // namespace xdist
