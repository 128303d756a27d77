#pragma once

#include <deque>

#include "supervisor/cell/cell_context.hpp"

namespace xdist
{
/// What a trial's ranks need to share out a `map`, or to resume together, without a process group: meetings, decisions,
/// a count of the batches that are taken, and a way to other nodes. The items and the results are never read here.
class shared_work
{
public:
    explicit shared_work(cell_context& cell) : m_cell(cell) {}

    void take(const task& one, const from_rank::meet& report);
    void take(const task& one, const from_rank::claim& report);
    void take(const task& one, const from_rank::propose& report);
    void take(const task& one, const from_rank::pass_on& report, const std::vector<task>& ranks);
    /// Ends a meeting to which every rank has come, or to which some rank never will.
    void tick(const std::vector<task>& ranks);

private:
    std::string why_they_cannot_meet(const std::vector<task>& ranks, const std::vector<int>& absent) const;

    cell_context& m_cell;
    /// By rank.
    std::map<int, from_rank::meet> m_waiting;
    to_rank::claimed m_counts;
    /// The first proposal on each of the latest topics, the oldest first.
    std::deque<from_rank::propose> m_decisions;
};
} // namespace xdist
