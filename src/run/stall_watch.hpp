#pragma once

#include <map>
#include <optional>
#include <set>

#include "run/member.hpp"
#include "wire/message.hpp"

namespace xdist
{
/// Notices ranks that wait long in one collective while others have finished or are elsewhere.
class stall_watch
{
public:
    static constexpr auto ask_every = 2s;
    static constexpr auto patience = 30s;

    /// A rank's "position" report: its stack, and a token that names the collective call it is in, if any.
    void record(int rank, const json& report, time_point now);
    /// Words for the user, once for each stall.
    std::optional<std::string> check(const std::vector<member>& members, const cell_sources& sources, time_point now);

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
