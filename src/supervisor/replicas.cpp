#include "supervisor/replicas.hpp"

#include "text/doubles.hpp"
#include <algorithm>
#include <cmath>

namespace xdist
{
std::optional<std::string> replica_check::add(const from_rank::replica& copy, std::size_t ranks)
{
    auto& copies = m_sums[{copy.name, copy.layout}];
    copies.push_back(doubles_in(copy.sums.view()));
    if (copies.size() != ranks)
    {
        return std::nullopt;
    }
    for (std::size_t index = 0; index < copies.front().size(); ++index)
    {
        const double first = copies.front()[index];
        const auto is_trained = [&](const auto& sums) { return index < sums.size() && !std::isnan(sums[index]); };
        // Different models of GPU may round the same step differently.
        const auto differs = [&](const auto& sums) { return std::abs(sums[index] - first) > 1e-5 * std::abs(first); };
        if (std::ranges::all_of(copies, is_trained) && std::ranges::any_of(copies, differs))
        {
            return concat("the weights of `", copy.name,
                          "` differ between the ranks, so they did not train together, and pull= brings "
                          "only one rank's. For one model, call it through DistributedDataParallel in every step");
        }
    }
    return std::nullopt;
}
} // namespace xdist
