#include "supervisor/diagnosis/replicas.hpp"

#include "text/doubles.hpp"
#include <algorithm>
#include <cmath>

namespace xdist
{
namespace
{
using sums_by_rank = std::map<int, std::vector<double>>;

bool is_changed(const std::vector<double>& sums, std::size_t index)
{
    return index < sums.size() && !std::isnan(sums[index]);
}

bool weights_differ(const sums_by_rank& copies)
{
    const auto& firsts = copies.begin()->second;
    for (std::size_t index = 0; index < firsts.size(); ++index)
    {
        const double first = firsts[index];
        const auto is_trained = [&](const auto& one) { return is_changed(one.second, index); };
        // Different models of GPU may round the same step differently.
        const auto differs = [&](const auto& one)
        { return std::abs(one.second[index] - first) > 1e-5 * std::abs(first); };
        if (std::ranges::all_of(copies, is_trained) && std::ranges::any_of(copies, differs))
        {
            return true;
        }
    }
    return false;
}

/// Whether some rank trained a parameter that the pulled copy has untrained.
bool lacks_trained_parts(const sums_by_rank& copies)
{
    const auto& pulled = copies.begin()->second;
    for (std::size_t index = 0; index < pulled.size(); ++index)
    {
        const auto is_trained = [&](const auto& copy) { return is_changed(copy.second, index); };
        if (!is_changed(pulled, index) && std::ranges::any_of(copies, is_trained))
        {
            return true;
        }
    }
    return false;
}

bool data_differ(const sums_by_rank& copies)
{
    const auto& pulled = copies.begin()->second;
    return is_changed(pulled, 0) && std::ranges::any_of(copies, [&](const auto& one)
                                                        { return is_changed(one.second, 0) && one.second != pulled; });
}
} // namespace

std::optional<std::string> replica_check::add(const from_rank::replica& copy, int rank, std::size_t ranks)
{
    auto& copies = m_sums[{copy.name, copy.layout}];
    copies[rank] = doubles_in(copy.sums.view());
    const bool is_model = !copy.layout.empty();
    // A copy without a name stands for all that a rank has trained, where nothing of that is pulled.
    if (copy.name.empty())
    {
        if (copies.size() != ranks || !weights_differ(copies))
        {
            return std::nullopt;
        }
        return "each rank trained a model of its own, since they shared no gradients. For one model, add split=on to a "
               "loop that was written for one GPU, or call the model through DistributedDataParallel";
    }
    if (copies.size() == ranks && is_model && lacks_trained_parts(copies))
    {
        return fmt::format("the ranks trained different parts of `{}`, and pull= brings rank 0's copy, which lacks the "
                           "others. For every rank's, write gather={}",
                           copy.name, copy.name);
    }
    if (copies.size() != ranks || !(is_model ? weights_differ(copies) : data_differ(copies)))
    {
        return std::nullopt;
    }
    if (is_model)
    {
        return fmt::format(
            "the weights of `{}` differ between the ranks, so they did not train together, and pull= brings only one "
            "rank's. For one model, call it through DistributedDataParallel in every step, or add split=on to a loop "
            "that was written for one GPU",
            copy.name);
    }
    return fmt::format("the ranks' copies of `{}` differ, since each changed its own, and pull= brings only rank 0's. "
                       "For every rank's part, write gather={} and join the copies in the notebook",
                       copy.name, copy.name);
}
} // namespace xdist
