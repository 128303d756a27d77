#include "job/preparation.hpp"

#include "launchers/launcher.hpp"

namespace xdist
{
inventory devices_for(const cell_options& options, const environment& variables)
{
    return discover_devices(with_overrides(variables, options.env));
}

launch_plan plan_here(const cell_options& options, const environment& variables)
{
    return runs_here(options) ? make_plan(options, devices_for(options, variables)) : launch_plan();
}
} // namespace xdist
