#pragma once

#include "messages/rank_messages.hpp"
#include <map>

namespace xdist
{
/// Compares the ranks' copies of each pulled model.
class replica_check
{
public:
    /// Returns a notice once all `ranks` have reported that model, if a parameter that all have trained differs.
    std::optional<std::string> add(const from_rank::replica& copy, std::size_t ranks);

private:
    std::map<std::pair<std::string, std::string>, std::vector<std::vector<double>>> m_sums;
};
} // namespace xdist
