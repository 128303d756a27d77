#include "job/preparation.hpp"

#include "launchers/launcher.hpp"
#include "limits.hpp"
#include "platform/memory.hpp"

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

bool can_stand_by(const cell_request& request, int slots, std::uint64_t free_memory)
{
    // A CUDA build of torch takes about this much once imported. Half of the free memory stays untouched.
    constexpr std::uint64_t rank_size = 512 * limits::mib;
    const auto& options = request.options;
    return options.standby && options.group.empty() && runs_here(options) && !request.program.imports.empty() &&
           static_cast<std::uint64_t>(slots) * rank_size <= free_memory / 2;
}

void prepare_for_trials(cell_request& request, const launch_plan& plan)
{
    if (request.options.is_sweep() && can_stand_by(request, 2 * plan.slots, available_memory()))
    {
        request.imports_for_next_trial = request.program.imports;
    }
}
} // namespace xdist
