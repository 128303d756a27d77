#include "store/facts.hpp"

#include "platform/network.hpp"

namespace xdist
{
job_facts facts_of(const cell_request& request, const strings& gpus)
{
    static const std::set<std::string> for_readers{"as", "show", "throttle", "grace", "view", "per_trial", "profile"};
    job_facts facts{.host = host_name(),
                    .started_at = clock::now(),
                    .options = {},
                    .items = request.items,
                    .gpus = gpus,
                    .notes = request.notes};
    for (const auto& one : request.options.in_effect)
    {
        if (for_readers.contains(one.name))
        {
            facts.options.emplace_back(one.name, one.value);
        }
    }
    // An expression may have had a secret filled into it. Readers need only the names, and whether there are items.
    for (const auto& name : request.options.pull)
    {
        facts.options.emplace_back("pull", name);
    }
    for (const auto& name : request.options.gather)
    {
        facts.options.emplace_back("gather", name);
    }
    if (request.options.is_sweep())
    {
        facts.options.emplace_back("each", "items");
    }
    return facts;
}
} // namespace xdist
