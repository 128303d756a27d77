#include "launchers/slurm.hpp"

#include <algorithm>
#include <iostream>

#include "launchers/command_launcher.hpp"
#include "launchers/node_python.hpp"
#include "launchers/srun.hpp"
#include "platform/signals.hpp"

namespace xdist
{
namespace
{
constexpr std::string_view job_id_follows = "xeus-distributed is in job ";

class slurm_launcher final : public command_launcher
{
public:
    slurm_launcher(const cell_options& options, const environment& variables)
        : m_srun(srun_command(options, variables)), m_variables(srun_variables(options, variables)),
          m_python(options.python), m_nodes(options.nodes.value_or(1))
    {
    }

    int node_count() const override { return m_nodes; }
    bool is_remote() const override { return true; }

    void start(const start_settings& settings, agent_listener& listener) override
    {
        const auto address = lookup(m_variables, "XEUS_DISTRIBUTED_ADDRESS");
        const auto access = listener.listen_on_network(address);
        auto command = m_srun;
        const auto agent =
            m_python.empty() ? strings{settings.agent_program} : strings{m_python, "-c", start_agent_code};
        command.insert(command.end(), agent.begin(), agent.end());
        command.insert(command.end(), {"slurm", access.port});
        if (address)
        {
            command.push_back(*address);
        }
        run_guarded(settings, command, m_variables, access.credentials);
    }

    std::string why_waiting() const override
    {
        const auto job = queued_job(output());
        if (job.empty())
        {
            return "";
        }
        const auto reason = queue_reason(job, m_variables);
        return fmt::format("Slurm job {} is queued{}{}", job, reason.empty() ? "" : ": ", reason);
    }

    std::string loss() const override { return loss_reported_by_srun(output()); }
    void on_agents_present() override { send_signal(agents_present_signal); }
    bool kills_ranks() const override { return true; }

    std::string describe_cpu_shortage(const std::string& node, int cpus, int ranks) const override
    {
        return fmt::format("Slurm gave {} {} for {} ranks; add --cpus-per-task to slurm=", node,
                           counted(static_cast<std::size_t>(cpus), "CPU"), ranks);
    }

private:
    bool makes_own_job() const
    {
        const auto names_job = [](const std::string& flag) { return flag.starts_with("--jobi"); };
        return !m_variables.contains("SLURM_JOB_ID") && !m_variables.contains("SLURM_JOBID") &&
               std::ranges::none_of(m_srun, names_job);
    }

    launcher_exit explain(const exit_status& /*status*/) const override
    {
        std::string job;
        strings lines;
        for (const auto& line : split(trim(output()), '\n'))
        {
            if (line.starts_with(job_id_follows))
            {
                job = line.substr(job_id_follows.size());
            }
            // A missing directory has a notice of its own.
            else if (!contains(line, "couldn't chdir") && std::ranges::find(lines, line) == lines.end())
            {
                lines.push_back(line);
            }
        }
        const auto said = join(lines, "\n");
        // srun waits for a silent node before it gives its job back, and may have been killed by then.
        if (!job.empty() && makes_own_job() && contains(said, "forcing job termination"))
        {
            cancel_job(job, m_variables);
        }
        return {.cause = why_srun_ended(said),
                .was_cancelled = contains(said, " CANCELLED AT "),
                .remarks = said.empty() ? "" : fmt::format("srun said:\n{}\n", said)};
    }

    strings m_srun;
    environment m_variables;
    std::string m_python;
    int m_nodes;
};
} // namespace

std::unique_ptr<launcher> make_slurm_launcher(const cell_options& options, const environment& variables)
{
    return std::make_unique<slurm_launcher>(options, variables);
}

agent_settings slurm_agent_settings(const strings& arguments)
{
    const auto variables = own_environment();
    auto settings = settings_on_node(std::stoi(lookup(variables, "SLURM_NODEID").value_or("0")));
    const auto address =
        arguments.size() > 1 ? arguments[1] : lookup(variables, "SLURM_LAUNCH_NODE_IPADDR").value_or("");
    settings.endpoint = fmt::format("tcp://{}:{}", address, arguments.at(0));
    settings.credentials = read_credentials();
    if (settings.node == 0)
    {
        std::cout << job_id_follows << lookup(variables, "SLURM_JOB_ID").value_or("") << '\n' << std::flush;
    }
    settings.name = lookup(variables, "SLURMD_NODENAME").value_or(settings.name);
    return settings;
}
} // namespace xdist
