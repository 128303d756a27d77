#include "session/standby.hpp"

namespace xdist
{
namespace
{
strings packages_of(const strings& imports)
{
    strings packages;
    for (const auto& name : imports)
    {
        auto package = name.substr(0, name.find_first_of(".:"));
        if (std::ranges::find(packages, package) == packages.end())
        {
            packages.push_back(std::move(package));
        }
    }
    return packages;
}

strings selectors_of(const launch_plan& plan)
{
    strings selectors;
    for (const auto& gpu : plan.gpus)
    {
        selectors.push_back(gpu.selector);
    }
    return selectors;
}
} // namespace

bool imports_fit(const strings& done, const strings& wanted)
{
    if (!std::ranges::all_of(done,
                             [&](const std::string& name) { return std::ranges::find(wanted, name) != wanted.end(); }))
    {
        return false;
    }
    const auto order = packages_of(wanted);
    auto position = order.begin();
    return std::ranges::all_of(packages_of(done),
                               [&](const std::string& package)
                               {
                                   position = std::find(position, order.end(), package);
                                   return position != order.end();
                               });
}

bool standby_fits(const supervisor& waiting, const cell_request& request, const launch_plan& plan)
{
    const auto& then = waiting.processes().program();
    const auto& now = request.program;
    const auto& had = waiting.nodes().plan();
    const bool same_shape = had.slots == plan.slots && had.is_sweep == plan.is_sweep &&
                            had.per_trial == plan.per_trial && had.on_tpu == plan.on_tpu && had.tpus == plan.tpus &&
                            had.shares_gpus == plan.shares_gpus && had.masks_gpus == plan.masks_gpus &&
                            selectors_of(had) == selectors_of(plan);
    const bool same_start = then.command == now.command && then.variables == now.variables &&
                            had.variables == plan.variables && had.most_restarts == plan.most_restarts &&
                            then.fingerprint == now.fingerprint;
    const auto has_fitting_imports = [&](const auto& entry)
    { return imports_fit(entry.second.imported.value_or(then.imports), now.imports); };
    return same_shape && same_start && !waiting.processes().have_imports_failed() &&
           std::ranges::all_of(waiting.processes().all(), has_fitting_imports);
}

} // namespace xdist
