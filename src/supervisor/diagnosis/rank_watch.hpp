#pragma once

#include "supervisor/cell/cell_context.hpp"
#include "supervisor/diagnosis/collective_watch.hpp"
#include "supervisor/diagnosis/replicas.hpp"

namespace xdist
{
/// Asks an attempt's ranks now and then how they are doing, and tells the user what looks wrong. Changes no task.
class rank_watch
{
public:
    rank_watch(cell_context& cell, time_point now)
        : m_cell(cell), m_measure_memory_at(now + 1500ms), m_ask_positions_at(now + collective_watch::ask_every)
    {
    }

    /// Returns whether the rank has long been in one collective.
    bool take(int rank, const from_rank::position& report, time_point now)
    {
        m_collectives.record(rank, report, now);
        return m_collectives.has_waited(rank, now - 8s);
    }
    void take(int trial, int rank, const from_rank::likeness& report);
    void take(int rank, const from_rank::replica& report, std::size_t ranks)
    {
        m_cell.notice(m_replicas.add(report, rank, ranks).value_or(""));
    }
    /// `peers` are the ranks that should be meeting in collectives, or null if none should.
    void tick(const std::vector<task>* peers, time_point now);
    time_point next_deadline() const { return std::min(m_measure_memory_at, m_ask_positions_at); }

private:
    struct shared_trait
    {
        std::set<int> reporters;
        std::string text;
        bool is_said = false;
    };

    cell_context& m_cell;
    collective_watch m_collectives;
    replica_check m_replicas;
    /// By trial and key, who has reported each likeness. Likenesses between trials are under the trial -1.
    std::map<std::pair<int, std::string>, shared_trait> m_alike;
    int m_likenesses_said = 0;
    time_point m_measure_memory_at;
    time_point m_ask_positions_at;
};
} // namespace xdist
