#include "launchers/launcher.hpp"

#include "launchers/local.hpp"
#include "launchers/ray.hpp"
#include "launchers/slurm.hpp"
#include "launchers/ssh.hpp"

namespace xdist
{
bool runs_here(const cell_options& options)
{
    return !options.nodes;
}

std::unique_ptr<launcher> choose_launcher(const cell_options& options, const environment& variables)
{
    if (!options.hosts.empty())
    {
        return make_ssh_launcher(options, variables);
    }
    if (!options.ray.empty())
    {
        return make_ray_launcher(options);
    }
    return runs_here(options) ? make_local_launcher() : make_slurm_launcher(options, variables);
}
} // namespace xdist
