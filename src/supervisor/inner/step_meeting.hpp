#pragma once

#include "supervisor/process_table.hpp"

namespace xdist
{
/// Brings running ranks to a halt at one and the same step, without their process group.
///
/// Each rank waits at its next step, and ranks that are behind are sent on to the farthest. A rank that waits can hold
/// up a peer that needs it, so unless all the ranks arrive soon, they carry on and the meeting tries again.
class step_meeting
{
public:
    step_meeting(process_table& processes, outbox& outgoing) : m_processes(processes), m_outbox(outgoing) {}

    /// `ranks` maps each process to its rank, and is empty while the ranks cannot meet.
    void tick(const std::map<int, int>& ranks, time_point now);
    void on_report(int process, const from_rank::at_step& report);
    /// Lets the ranks carry on.
    void end();

    bool have_all_arrived() const;
    /// Whether the ranks have failed to meet both at a report and at an optimizer's step.
    bool has_tried_every_way() const { return m_misses >= 2; }
    time_point next_deadline() const { return m_ranks.empty() ? m_rest_until : m_give_up_at; }
    /// Why the last try failed, or nothing.
    const std::string& obstacle() const { return m_obstacle; }

private:
    /// Optimizer steps, and calls of `report` since the last step.
    using position = std::pair<std::int64_t, std::int64_t>;

    void ask(position target);
    position earliest_common_step() const;
    bool passes_over_reports() const;
    void give_up(time_point now);

    process_table& m_processes;
    outbox& m_outbox;
    /// Each process's rank. Empty between tries.
    std::map<int, int> m_ranks;
    std::map<int, from_rank::at_step> m_latest;
    int m_request = 0;
    position m_target;
    int m_misses = 0;
    time_point m_give_up_at = never;
    time_point m_rest_until = never;
    std::string m_obstacle;
};
} // namespace xdist
