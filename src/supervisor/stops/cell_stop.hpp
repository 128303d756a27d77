#pragma once

#include "supervisor/cell/policy.hpp"

namespace xdist
{
/// Stops one cell, or one trial of a sweep. It takes each task through the policy's steps, and holds back the harsh
/// ones from a rank that is handling the stop or saving.
class cell_stop
{
public:
    /// A rank reports each part of a save, so one that says nothing for this long is stuck.
    static constexpr auto silence_while_saving = 60s;

    cell_stop(int cell, const cell_options& options, const policy& rules, stop_reason reason, time_point now,
              std::optional<int> trial = std::nullopt);

    /// While `are_reports_unread`, a rank may be handling the stop unheard, so every rank gets its grace.
    void advance(task_table& tasks, process_table& processes, bool are_reports_unread, time_point now);
    /// For a second interrupt. It shortens the waits, and spares no rank.
    void hurry();
    /// For a rank that could not be interrupted while it was starting.
    void interrupt_late(const task& started, process_table& processes) const;

    stop_reason reason() const { return m_reason; }
    time_point began_at() const { return m_began_at; }
    /// Whether no step has been taken yet.
    bool is_pending() const { return m_state == state::pending; }
    /// Whether even SIGKILL has had no answer from this task, so that there is no use in waiting for it.
    bool has_given_up_on(const task& one) const;
    const std::set<int>& cut_short() const { return m_cut_short; }

private:
    enum class state : std::uint8_t
    {
        pending,
        begun,
        collectives_aborted
    };

    bool concerns(const task& one) const { return one.trial == m_trial.value_or(one.trial); }
    bool is_spared(const task& one, bool has_grace, time_point now) const;
    void carry_out(stop_action action, const std::vector<task*>& due, task_table& tasks, process_table& processes,
                   time_point now);
    void interrupt(const std::vector<int>& running, process_table& processes) const;
    void abort_collectives(const std::vector<task*>& due, task_table& tasks, process_table& processes, time_point now);
    void end_process(task& one, int signal, process_table& processes, time_point now);

    int m_cell;
    std::optional<int> m_trial;
    const policy& m_policy;
    stop_reason m_reason;
    time_point m_began_at;
    time_point m_grace_ends_at;
    bool m_has_results;
    state m_state = state::pending;
    /// No step is ever taken on this one. Each task gets a copy, by its index.
    stop_plan m_plan;
    std::map<int, stop_plan> m_plans;
    std::set<int> m_cut_short;
};
} // namespace xdist
