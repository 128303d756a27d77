#pragma once

#include "supervisor/cell/cell_run.hpp"
#include "supervisor/inner/step_meeting.hpp"

namespace xdist
{
/// A cell with `into=`, which waits until the job's ranks have met at a step, runs in them, and lets them carry on.
class inner_cell
{
public:
    inner_cell(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job, time_point now);

    /// Null unless the process is running this cell, and not the job's own cell.
    task* task_of(int process);
    /// Returns whether the report is on this cell, and this cell still runs.
    bool on_report(int process, const from_rank::message& report, time_point now);
    /// Call before the process is forgotten.
    void on_exit(time_point now);
    /// `outer` is the job's own cell, or null if that cell has finished.
    void tick(const cell_run* outer, time_point now);
    time_point next_deadline(time_point now) const;

    cell_run& run() { return m_run; }
    bool has_finished() const { return m_run.current_state() == cell_run::state::finished; }

private:
    bool has_launched() const { return m_run.current_state() != cell_run::state::waiting_for_nodes; }
    void wait_for_step(const cell_run& outer, time_point now);
    std::optional<std::string> why_no_collective() const;
    void answer_collectives();
    void end(const std::string& why, time_point now);

    cell_run m_run;
    step_meeting m_meeting;
    time_point m_explain_wait_at;
    std::string m_explained;
    /// Requests by rank. A rank that entered a collective alone would meet the job's next collective, and ruin the job.
    std::map<int, from_rank::before_collective> m_before_collective;
};
} // namespace xdist
