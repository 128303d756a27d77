#include "launchers/slurm.hpp"

#include <iostream>

#include <unistd.h>

#include "launchers/command_launcher.hpp"
#include "launchers/srun.hpp"
#include "platform/network.hpp"

namespace xdist
{
namespace
{
class slurm_launcher final : public command_launcher
{
public:
    slurm_launcher(const cell_options& options, const environment& variables)
        : m_srun(srun_command(options, variables)), m_variables(variables), m_nodes(options.nodes.value_or(1))
    {
    }

    int node_count() const override { return m_nodes; }
    bool is_remote() const override { return true; }

    void start(const start_settings& settings, agent_listener& listener) override
    {
        const auto address = lookup(m_variables, "XEUS_DISTRIBUTED_ADDRESS");
        const auto access = listener.listen_on_network(address);
        strings command{settings.agent_program, "guard", std::to_string(::getpid()), settings.folder};
        command.insert(command.end(), m_srun.begin(), m_srun.end());
        command.insert(command.end(), {settings.agent_program, "slurm", access.port});
        if (address)
        {
            command.push_back(*address);
        }
        run(command, settings.variables, access.credentials);
    }

    std::string why_waiting() const override
    {
        const auto job = queued_job(output());
        if (job.empty())
        {
            return "";
        }
        const auto reason = queue_reason(job, m_variables);
        return concat("Slurm job ", job, " is queued", reason.empty() ? "" : ": ", reason);
    }

    std::string describe_cpu_shortage(const std::string& node, int cpus, int ranks) const override
    {
        return concat("Slurm gave ", node, ' ', counted(static_cast<std::size_t>(cpus), "CPU"), " for ", ranks,
                      " ranks; add --cpus-per-task to slurm=");
    }

private:
    launcher_exit explain(const exit_status& /*status*/) const override
    {
        const auto said = trim(output());
        return {.cause = why_srun_ended(said),
                .was_cancelled = contains(said, " CANCELLED AT "),
                .remarks = said.empty() ? "" : concat("srun said:\n", said, '\n')};
    }

    strings m_srun;
    environment m_variables;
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
    agent_settings settings;
    const auto address =
        arguments.size() > 1 ? arguments[1] : lookup(variables, "SLURM_LAUNCH_NODE_IPADDR").value_or("");
    settings.endpoint = concat("tcp://", address, ':', arguments.at(0));
    std::getline(std::cin, settings.credentials);
    settings.credentials += '\n';
    settings.node = std::stoi(lookup(variables, "SLURM_NODEID").value_or("0"));
    settings.name = lookup(variables, "SLURMD_NODENAME").value_or(host_name());
    settings.parent = ::getppid();
    // The notebook's TMPDIR need not exist on this node.
    const auto temp = temp_folder(variables);
    settings.folder = make_private_folder(::access(temp.c_str(), W_OK) == 0 ? temp : "/tmp");
    return settings;
}
} // namespace xdist
