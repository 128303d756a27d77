#pragma once

#include "messages/step_vote.hpp"
#include "supervisor/cell/cell_context.hpp"

namespace xdist
{
/// Brings a trial's ranks to the same step before a Stop interrupts them, so that their handlers can use collectives.
class step_landing
{
public:
    step_landing(cell_context& cell, const std::vector<task>& ranks, time_point now);

    void take(int process, const from_rank::steps_made& answer);
    void on_landed(int process) { m_on_their_way.erase(process); }
    /// True once the ranks should be interrupted: all have landed, or they will not.
    bool advance(const std::vector<task>& ranks, time_point now);

private:
    cell_context& m_cell;
    std::vector<int> m_processes;
    int m_request;
    step_vote m_vote;
    bool m_has_chosen = false;
    std::set<int> m_on_their_way;
    time_point m_explain_at;
    time_point m_give_up_at;
};
} // namespace xdist
