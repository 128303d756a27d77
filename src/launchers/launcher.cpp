#include "launchers/launcher.hpp"

#include "launchers/local.hpp"
#include "launchers/slurm.hpp"

namespace xdist
{
bool runs_here(const cell_options& options)
{
    return !options.nodes;
}

std::unique_ptr<launcher> choose_launcher(const cell_options& options, const environment& variables)
{
    return runs_here(options) ? make_local_launcher() : make_slurm_launcher(options, variables);
}
} // namespace xdist
