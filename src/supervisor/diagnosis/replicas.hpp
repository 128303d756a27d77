#pragma once

#include "messages/rank_messages.hpp"
#include <map>

namespace xdist
{
/// Compares the ranks' copies of each pulled model, and of each pulled value that came from the notebook.
class replica_check
{
public:
    /// Returns a notice once all `ranks` have reported the copy's name, if `pull=` would miss what some ranks made.
    std::optional<std::string> add(const from_rank::replica& copy, int rank, std::size_t ranks);

private:
    std::map<std::pair<std::string, std::string>, std::map<int, std::vector<double>>> m_sums;
};
} // namespace xdist
