#include "session/standby.hpp"

#include <algorithm>

#include "text/utf8.hpp"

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

std::optional<std::string> first_difference(const environment& one, const environment& other)
{
    environment differing;
    std::ranges::set_symmetric_difference(one, other, std::inserter(differing, differing.end()));
    return differing.empty() ? std::nullopt : std::optional(differing.begin()->first);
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

std::string why_unfit(const supervisor& waiting, const cell_request& request, const launch_plan& plan)
{
    const auto& then = waiting.processes().program();
    const auto& now = request.program;
    const auto& had = waiting.nodes().plan();
    const bool same_shape = had.slots == plan.slots && had.is_sweep == plan.is_sweep &&
                            had.per_trial == plan.per_trial && had.on_tpu == plan.on_tpu && had.tpus == plan.tpus &&
                            had.shares_gpus == plan.shares_gpus && had.masks_gpus == plan.masks_gpus &&
                            selectors_of(had) == selectors_of(plan);
    if (waiting.processes().have_imports_failed())
    {
        return "an import failed in the standby ranks, ran your own code or took a GPU";
    }
    if (!same_shape || had.most_restarts != plan.most_restarts)
    {
        return "the standby ranks were of another number, or had other devices or restarts=";
    }
    if (const auto name = first_difference(with_overrides(then.variables, had.variables),
                                           with_overrides(now.variables, plan.variables)))
    {
        return concat("the variable ", *name, " had changed");
    }
    if (then.command != now.command || then.fingerprint != now.fingerprint || had.variables != plan.variables ||
        then.variables != now.variables)
    {
        return "args=, the directory, sys.path or the modules on it had changed";
    }
    for (const auto& [id, process] : waiting.processes().all())
    {
        if (const auto done = process.imported.value_or(then.imports); !imports_fit(done, now.imports))
        {
            return concat("it does not begin with the imports of the standby ranks (", shorten(join(done, ", "), 200),
                          ')');
        }
    }
    return "";
}
} // namespace xdist
