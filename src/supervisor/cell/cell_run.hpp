#pragma once

#include "events/event_log.hpp"
#include "supervisor/cell/verdict.hpp"
#include "supervisor/diagnosis/collective_watch.hpp"
#include "supervisor/diagnosis/replicas.hpp"
#include "supervisor/job_tables.hpp"
#include "supervisor/nodes/data_transfer.hpp"
#include "supervisor/stops/cell_stop.hpp"

namespace xdist
{
/// One cell from its submission to its verdict. It turns what its processes do into the states of tasks and into
/// events. After any call, call `tick`.
class cell_run
{
public:
    enum class state : std::uint8_t
    {
        waiting_for_nodes,
        running,
        /// All the ranks of a failed attempt are gone, and the next begins once the nodes are ready.
        restarting,
        /// No process is kept, and the verdict waits until all are gone.
        needs_job_to_end,
        finished
    };

    cell_run(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job, time_point now);

    /// Checks the nodes and gets the data to them. Call it until it is true. If a node cannot run the cell, that
    /// finishes.
    bool prepare_nodes();
    /// Throws `usage_error` if an option names a rank that the nodes do not have.
    void launch(time_point now);
    /// Null unless the process has a live task in this cell.
    task* task_of(int process) { return m_tasks.of_process(process); }
    void on_output(task& writer, process_stream stream, const shared_bytes& bytes);
    /// Ignores a report on another cell.
    void on_report(task& reporter, const from_rank::message& report, time_point now);
    void on_exit(task& ended, time_point now);
    /// Takes a `data_chunk` or a `fetch_failed`.
    void on_fetched(const auto& answer, time_point now)
    {
        m_transfer.take(answer);
        take_arrivals(now);
    }
    /// `lost` is empty if the agents ended as asked.
    void on_job_ended(const std::string& lost, const std::string& remarks, time_point now);
    void tick(time_point now);
    time_point next_deadline(time_point now) const;

    void interrupt(time_point now);
    /// `index` is a `shown_index`.
    void answer(int index, const to_rank::answer& given);
    /// Ends the cell at once as interrupted, for a caller that no longer waits. The job cannot be used afterwards.
    void abandon();
    /// For a cell that is stopped before its launch. The job goes on.
    void end_unlaunched() { conclude(judge_now("")); }
    /// For a job that is closing.
    void forbid_restarts() { m_restarts_left = 0; }
    /// Each text is shown once, since every rank tends to say the same.
    void notice(const std::string& text);

    /// What events call this task.
    int shown_index(const task& one) const { return m_policy.tasks_are_independent() ? one.trial : one.index; }
    int number() const { return m_number; }
    state current_state() const { return m_state; }
    bool is_stopping() const { return m_stop.has_value(); }
    bool can_restart() const;
    event_log& log() const { return *m_log; }
    const cell_request& request() const { return m_request; }
    const std::vector<task>& tasks() const { return m_tasks.all(); }
    /// It means something once the cell is finished.
    cell_outcome outcome() const;

private:
    enum class preparation : std::uint8_t
    {
        not_begun,
        surveying,
        sending
    };

    void start_tasks(std::size_t count, time_point now);
    task& assign_next(int slot, time_point now);
    void begin(const std::vector<task*>& assigned);
    void fill_free_slots(time_point now);

    void take(task& one, const from_rank::started& report, time_point now);
    static void take(task& one, const from_rank::gathered& report, time_point now);
    static void take(task& one, const from_rank::loaded& report, time_point now);
    void take(task& one, const from_rank::error& report, time_point now);
    void take(task& one, const from_rank::finished& report, time_point now);
    static void take(task& one, const from_rank::handling& report, time_point now);
    static void take(task& one, const from_rank::saving& report, time_point now);
    void take(task& one, const from_rank::saved& report, time_point now);
    void take_arrivals(time_point now);
    void on_arrival(data_transfer::arrival arrived, time_point now);
    void succeed(task& one, time_point now);
    void fail(task& one, failure fault, time_point now);
    void publish(const task& one);
    /// The tasks as the cell's readers know them.
    std::vector<task> shown_tasks() const;

    void stop(stop_reason reason, time_point now);
    void show_failure_early(time_point now);
    void stop_failed_trials(time_point now);
    void watch_ranks(time_point now);
    void settle();
    void restart(time_point now);
    verdict judge_now(const std::string& lost) const;
    void conclude(verdict result);

    int m_number;
    cell_request m_request;
    const policy& m_policy;
    std::shared_ptr<event_log> m_log;
    node_table& m_nodes;
    process_table& m_processes;
    data_relay& m_relay;
    node_survey& m_survey;
    outbox& m_outbox;

    preparation m_preparation = preparation::not_begun;
    state m_state = state::waiting_for_nodes;
    task_table m_tasks;
    /// Of the attempts before the last, the one that ran longest and left something to recover.
    std::vector<task> m_earlier_tasks;
    std::set<int> m_free_slots;
    data_transfer m_transfer;
    collective_watch m_collectives;
    replica_check m_replicas;
    /// By trial: the stops of the other ranks of those that have failed.
    std::map<int, cell_stop> m_trial_stops;
    std::optional<cell_stop> m_stop;
    int m_interrupts = 0;
    int m_failures = 0;
    int m_restarts_left;
    /// Whether a cell with into= ran in this attempt, and the changes that the ranks named.
    bool m_had_inner_cell = false;
    std::set<std::string> m_inner_changes;
    std::set<std::string> m_notices;
    verdict m_verdict;

    time_point m_timeout_at = never;
    time_point m_show_failure_at = never;
    time_point m_measure_memory_at;
    time_point m_ask_positions_at;
};
} // namespace xdist
