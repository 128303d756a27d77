#pragma once

#include "messages/step_vote.hpp"
#include "supervisor/cell/cell_context.hpp"

namespace xdist
{
/// Decides when a trial's ranks autosave. They do so at the same step, so that their shards fit and equal values are
/// stored once.
class autosaves
{
public:
    explicit autosaves(cell_context& cell) : m_cell(cell) {}

    void on_first_step(time_point now);
    /// Begins a round now, unless one is under way.
    void hurry(time_point now) { m_due_at = m_request == 0 ? now : m_due_at; }
    void take(int process, const from_rank::steps_made& answer);
    void take(int process, const from_rank::autosaved& report);
    void tick(const std::vector<task>& ranks, time_point now);
    time_point next_deadline() const { return m_due_at; }

private:
    clock::duration interval() const { return duration_of(60 * m_cell.request.options.autosave.value_or(0)); }
    void begin_round(const std::vector<int>& training, time_point now);
    void end_round(const std::vector<int>& training, time_point now);

    cell_context& m_cell;
    /// When the next round begins, or when the one that is under way is given up.
    time_point m_due_at = never;
    int m_round = 0;
    int m_request = 0;
    std::optional<step_vote> m_vote;
    /// The ranks that have yet to report on this round, and the steps that the others saved.
    std::set<int> m_saving;
    std::set<std::int64_t> m_steps;
    clock::duration m_longest_pause{};
};
} // namespace xdist
