#pragma once

#include <map>
#include <optional>

#include "messages/rank_messages.hpp"
#include "supervisor/task.hpp"

namespace xdist
{
/// Notices ranks that wait long in one collective while others have finished or are elsewhere.
class stall_watch
{
public:
    static constexpr auto ask_every = 2s;
    static constexpr auto patience = 30s;

    void record(int rank, const from_rank::position& report, time_point now);
    /// Words for the user, once for each stall.
    std::optional<std::string> check(const std::vector<task>& tasks, const cell_sources& sources, time_point now);

private:
    struct position
    {
        stack frames;
        std::string collective;
        time_point since;
        bool announced = false;
    };

    std::map<int, position> m_positions;
};
} // namespace xdist
