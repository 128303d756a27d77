#pragma once

#include "supervisor/cell/cell_context.hpp"

namespace xdist
{
/// Stops the ranks of one trial. Takes each rank through the policy's steps, and holds back the harsh steps from a rank
/// that is handling the stop or saving.
class trial_stop
{
public:
    trial_stop(const cell_context& cell, stop_reason reason, time_point now);

    void advance(std::vector<task>& ranks, time_point now);
    /// For a further Stop. Shortens the waits and ends the grace. Unless it `still_saves`, it spares no rank at all.
    void hurry(bool still_saves);
    /// Interrupts a rank that could not be interrupted while it was starting.
    void interrupt_late(const task& started) const;

    stop_reason reason() const { return m_reason; }
    /// Whether no step has been taken yet.
    bool is_pending() const { return m_state == state::pending; }
    /// Whether this task has been through every step, SIGKILL too if the policy has it, so that waiting is of no use.
    bool has_given_up_on(const task& one) const { return plan_of(one).next_due() == never; }
    const std::set<int>& cut_short() const { return m_cut_short; }

private:
    enum class state : std::uint8_t
    {
        pending,
        begun,
        collectives_aborted
    };

    const stop_plan& plan_of(const task& one) const { return m_plans.at(static_cast<std::size_t>(one.index)); }
    bool is_spared(const task& one, bool has_grace, time_point now) const;
    void carry_out(stop_action action, const std::vector<task*>& due, std::vector<task>& ranks, time_point now);
    void interrupt(const std::vector<int>& running) const;
    void abort_collectives(const task& first_due, std::vector<task>& ranks, time_point now);
    void end_process(task& one, int signal, time_point now);

    const cell_context& m_cell;
    process_table& m_processes;
    stop_reason m_reason;
    time_point m_grace_ends_at;
    bool m_still_saves = true;
    state m_state = state::pending;
    /// One plan for each rank, since a spared rank gets each step later than its peers.
    std::vector<stop_plan> m_plans;
    std::set<int> m_cut_short;
};
} // namespace xdist
