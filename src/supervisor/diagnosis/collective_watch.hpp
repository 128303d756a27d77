#pragma once

#include <set>

#include "supervisor/diagnosis/mismatches.hpp"
#include "supervisor/diagnosis/stragglers.hpp"

namespace xdist
{
/// Keeps each rank's last reported position, and says what is wrong with how the ranks wait for each other.
class collective_watch
{
public:
    static constexpr auto ask_every = 2s;
    static constexpr auto patience = 30s;

    void record(int rank, const from_rank::position& report, time_point now);
    /// Words for the user, once for each wait: at once for ranks that can never meet, and after `patience` otherwise.
    std::optional<std::string> check(const std::vector<task>& tasks, const cell_sources& sources, time_point now);
    bool has_waited(int rank, time_point since) const
    {
        const auto& known = m_positions.at(rank);
        return !known.collective.empty() && known.since <= since;
    }
    /// By rank, why each rank that waits for one which has finished has to fail. A rank is named only once.
    std::map<int, std::string> take_lone_waiters(const std::vector<task>& tasks);
    /// New words for the panel, if they have changed.
    std::optional<std::string> check_pace(std::size_t ranks) { return m_stragglers.update(m_positions, ranks); }

private:
    std::optional<std::string> describe_long_wait(const std::vector<task>& tasks, const cell_sources& sources,
                                                  time_point now);

    rank_positions m_positions;
    std::string m_last_mismatch;
    std::set<int> m_lone_waiters;
    straggler_watch m_stragglers;
};
} // namespace xdist
