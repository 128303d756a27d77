#include "launchers/srun.hpp"

#include <array>

#include "errors.hpp"
#include "platform/process.hpp"

namespace xdist
{
namespace
{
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
            throw usage_error(concat("slurm= cannot hold ", name,
                                     ": srun starts one agent a node, and nodes= and nprocs= set the sizes"));
        }
    }
}
} // namespace

strings srun_command(const cell_options& options, const environment& variables)
{
    refuse_own_flags(options.slurm);
    const auto srun = find_program("srun", variables);
    if (!srun)
    {
        throw usage_error("nodes= and slurm= need Slurm's srun, which is not on PATH");
    }
    // Explicit, because srun reads what an enclosing job left in the environment as options.
    const auto nodes = options.nodes.value_or(1);
    strings command{*srun,
                    concat("--nodes=", nodes),
                    concat("--ntasks=", nodes),
                    "--ntasks-per-node=1",
                    "--kill-on-bad-exit=1",
                    "--input=all",
                    "--export=ALL",
                    "--job-name=xeus-distributed"};
    // Without it, a step waits for the CPUs of the step that runs the notebook.
    if (variables.contains("SLURM_JOB_ID"))
    {
        command.emplace_back("--overlap");
    }
    else if (options.nprocs &&
             std::ranges::none_of(
                 options.slurm, [](const std::string& flag)
                 { return flag.starts_with("-c") || flag.starts_with("--cpus") || flag == "--exclusive"; }))
    {
        // Slurm's default is one CPU for a task, and all of a node's ranks are in ours.
        command.push_back(concat("--cpus-per-task=", *options.nprocs));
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
    // The most telling signs first: one cause sets off the later messages too.
    constexpr std::array causes{std::pair("DUE TO TIME LIMIT", "the Slurm job reached its time limit"),
                                std::pair("DUE TO NODE FAILURE", "a node of the Slurm job failed"),
                                std::pair("DUE TO PREEMPTION", "the Slurm job was preempted"),
                                std::pair("cannot reach the notebook", "a node cannot reach the notebook"),
                                std::pair("has been revoked", "the Slurm job was cancelled in the queue")};
    for (const auto& [sign, cause] : causes)
    {
        if (const auto line = line_with(sign); !line.empty())
        {
            return concat(cause, " (", line, ')');
        }
    }
    // srun cancels the step itself once a task has died, so whichever came first is the cause.
    for (const auto& line : lines)
    {
        if (contains(line, " CANCELLED AT "))
        {
            return concat("the Slurm job was cancelled (", line, ')');
        }
        if (contains(line, ": task") && contains(line, "error"))
        {
            return concat("a node's agent was lost (", line, ')');
        }
    }
    const auto error = line_with("error");
    return "srun ended: " + (error.empty() ? lines.front() : error);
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
} // namespace xdist
