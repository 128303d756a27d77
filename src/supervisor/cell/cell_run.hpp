#pragma once

#include "supervisor/cell/attempt.hpp"
#include "supervisor/cell/verdict.hpp"
#include "supervisor/nodes/node_preparation.hpp"

namespace xdist
{
/// One cell from its submission to its verdict: the preparation of the nodes, and then one attempt after another.
/// After any call, here or on the attempt, call `tick`.
class cell_run
{
public:
    enum class state : std::uint8_t
    {
        waiting_for_nodes,
        running,
        /// All the ranks of a failed attempt are gone, and the next attempt begins once the nodes are ready.
        restarting,
        /// No process is kept, and the verdict waits until every process is gone.
        needs_job_to_end,
        finished
    };

    cell_run(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job, time_point now);

    /// Call until the result is true. If a node cannot run the cell, the cell finishes with that error.
    bool prepare_nodes();
    /// Throws `usage_error` if an option names a rank that the nodes do not have.
    void launch(time_point now);
    /// Null unless the process has a live task in this cell.
    task* task_of(int process);
    /// Null before the launch.
    attempt* current_attempt() { return m_attempt.get(); }
    /// Returns whether the report is on this cell. Other reports are ignored.
    bool on_report(task& reporter, const from_rank::message& report, time_point now);
    /// Takes a `data_chunk` or a `fetch_failed`.
    void on_fetched(const auto& answer, time_point now)
    {
        m_cell.transfer.take(answer);
        if (m_attempt)
        {
            m_attempt->take_arrivals(now);
        }
    }
    /// Finishes the cell, whatever its ranks are doing. `lost` is why, and is empty if the agents ended as asked.
    void end(const std::string& lost, const std::string& remarks, time_point now);
    void tick(time_point now);
    time_point next_deadline(time_point now) const;

    void interrupt(time_point now);
    /// `index` is the task's index in events.
    void answer(int index, const to_rank::answer& given);
    /// Ends the cell at once as interrupted, for a caller that no longer waits. The job cannot be used afterwards.
    void abandon() { conclude({.how = verdict::ending::interrupted, .report = {}}); }
    /// For a job that is closing.
    void forbid_restarts() { m_restarts_left = 0; }
    /// For a job whose agents stop the ranks by themselves. Call `tick` no more.
    void leave_ranks_alone(time_point now);

    const cell_context& context() const { return m_cell; }
    state current_state() const { return m_state; }
    bool is_stopping() const { return m_stop.has_value(); }
    bool can_restart() const { return m_cell.failures > 0 && m_restarts_left > 0; }
    /// The attempt's ranks, or a sweep's first trial's. Empty before the launch.
    const std::vector<task>& ranks() const;
    /// Meaningful once the cell is finished.
    cell_outcome outcome() const;

private:
    struct whole_stop
    {
        stop_reason reason;
        time_point since;
    };

    void stop(stop_reason reason, time_point now);
    void show_failure_early(time_point now);
    void settle();
    void restart(time_point now);
    verdict judge_now(const std::string& lost) const;
    void conclude(verdict result);

    cell_context m_cell;
    node_preparation m_preparation{m_cell};
    std::unique_ptr<attempt> m_attempt;
    state m_state = state::waiting_for_nodes;
    std::optional<whole_stop> m_stop;
    int m_interrupts = 0;
    int m_restarts_left;
    /// The changes that cells with into= made in this attempt. Unset if no such cell ran.
    std::optional<std::set<std::string>> m_inner_changes;
    verdict m_verdict;
    time_point m_timeout_at;
    time_point m_show_failure_at = never;
};
} // namespace xdist
