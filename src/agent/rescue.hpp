#pragma once

#include "agent/rank_process.hpp"
#include "messages/step_vote.hpp"

namespace xdist
{
/// Sees a node's ranks through their own stop and save, when no supervisor will. It only chooses their last step and
/// limits their time.
class rescue
{
public:
    /// `ranks` are those of `processes` that have had a cell.
    rescue(std::map<int, rank_process>& processes, const std::set<int>& ranks, bool is_terminated,
           clock::duration grace);

    void on_report(int process, const shared_bytes& report);
    /// Kills the ranks that have run out of time. Returns false once no rank is left.
    bool advance();

private:
    std::map<int, rank_process>& m_processes;
    clock::duration m_grace;
    step_vote m_vote;
    time_point m_vote_ends_at;
    std::map<int, time_point> m_deadlines;
};
} // namespace xdist
