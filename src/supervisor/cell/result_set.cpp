#include "supervisor/cell/result_set.hpp"

#include <algorithm>

#include "catalogue/catalogue.hpp"
#include "plan/launch_plan.hpp"

namespace xdist
{
result_share share_of(const cell_options& options, int rank, int ranks)
{
    const auto is_selected = [&](int other) { return is_among(options.ranks, other, ranks); };
    int first = 0;
    while (first < rank && !is_selected(first))
    {
        ++first;
    }
    const bool is_first = rank == first;
    return {.pulled = !options.pull.empty() && is_selected(rank) && is_first,
            .gathered = !options.gather.empty() && is_selected(rank) && (is_first || !options.is_sweep())};
}

void result_set::keep_longest_attempt()
{
    if (!m_parcels.empty())
    {
        entries described;
        std::ranges::transform(m_parcels, std::back_inserter(described), &parcel::described);
        const int longest = longest_attempt(described);
        std::erase_if(m_parcels, [&](const parcel& one) { return one.attempt != longest; });
    }
}
} // namespace xdist
