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

bool imports_fit(const strings& planned, const strings& done, const strings& wanted)
{
    const auto planned_order = packages_of(planned);
    const auto wanted_order = packages_of(wanted);
    const auto is_in = [](const auto& names, const std::string& name)
    { return std::ranges::find(names, name) != names.end(); };
    // A package that is imported earlier may change what a later one does.
    const auto follows_the_same = [&](const std::string& package)
    {
        const std::ranges::subrange had(planned_order.begin(), std::ranges::find(planned_order, package));
        return std::all_of(wanted_order.begin(), std::ranges::find(wanted_order, package),
                           [&](const std::string& earlier) { return is_in(had, earlier); });
    };
    return std::ranges::all_of(done, [&](const std::string& name) { return is_in(wanted, name); }) &&
           std::ranges::all_of(packages_of(done), follows_the_same);
}

std::optional<strings> imports_done(const supervisor& waiting)
{
    std::optional<strings> done;
    for (const auto& [id, process] : waiting.processes().all())
    {
        if (!process.imported || (done && done != process.imported))
        {
            return std::nullopt;
        }
        done = process.imported;
    }
    return done;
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
        return fmt::format("the variable {} had changed", *name);
    }
    if (then.command != now.command || then.fingerprint != now.fingerprint || had.variables != plan.variables ||
        then.variables != now.variables)
    {
        return "args=, the directory, sys.path or the modules on it had changed";
    }
    if (const auto done = imports_done(waiting).value_or(then.imports); !imports_fit(then.imports, done, now.imports))
    {
        return fmt::format("it does not begin with the imports of the standby ranks ({})",
                           shorten(join(done, ", "), 200));
    }
    return "";
}
} // namespace xdist
