#pragma once

#include "supervisor/front_end_queue.hpp"
#include "supervisor/inner/inner_cell.hpp"

namespace xdist
{
/// Decides everything about one job, from its agents' messages and the time. The supervisor has no socket or clock, and
/// draws nothing: its effects are the messages in its outbox, signals to its launcher, and each cell's events.
class supervisor
{
public:
    struct settings
    {
        std::string run_id;
        cell_options options;
        rank_program program;
        launch_plan plan;
    };

    supervisor(const settings& wanted, launcher& agents, time_point now);

    /// Returns false, with `request` untouched, if the job has ended or is ending.
    bool submit(cell_request& request, std::shared_ptr<event_log> log, time_point now);
    void interrupt(time_point now);
    void answer(int task_index, const to_rank::answer& given);
    /// A cell that has not finished is abandoned, and ends the job, since its ranks are in no known state.
    cell_outcome take_outcome(time_point now);
    /// Ends a job that nobody wants any more. An idle group's ranks get a moment for their exit handlers.
    void dismiss(time_point now);

    /// Takes a cell with `into=`, which runs during the job's own cell. Throws `usage_error` if the job cannot take it.
    void submit_inside(cell_request request, std::shared_ptr<event_log> log, time_point now);
    /// The cell that `submit_inside` took. Call `take_outcome_inside`, which removes the cell, once it has finished.
    cell_run& cell_inside() { return m_inner->run(); }
    cell_outcome take_outcome_inside() { return std::exchange(m_inner, nullptr)->run().outcome(); }

    /// A message that cannot be read, or that makes no sense, ends the job with the problem as its error.
    void on_message(const agent_listener::incoming& incoming, time_point now);
    /// Call only while messages are being read, since otherwise a node's silence means nothing.
    void check_for_lost_nodes(time_point now);
    void on_agents_gone(const launcher_exit& exit, time_point now);
    /// Call when no message can be sent or received any more. The guard then ends the agents.
    void on_connection_broken(const std::string& why, time_point now);
    /// Ends the job with that error, once its ranks have saved.
    void fail(const std::string& why, time_point now);
    /// As `fail`, but the launcher's exit has the last word, since its nodes' messages arrive in any order.
    void on_launcher_loss(const std::string& why, time_point now);
    void set_waiting(const std::string& reason);
    /// Call after any method above, and by `next_deadline`.
    void tick(time_point now);
    time_point next_deadline(time_point now) const;
    std::vector<outbox::entry> take_messages() { return m_outbox.take(); }

    /// Whether to read no messages for now, because a reader of events or of the front end's queue is far behind.
    bool is_backed_up() const;
    bool has_cell_waiting_for_nodes() const { return running_cell() != nullptr && !m_nodes.are_all_present(); }
    bool has_ended() const { return m_state == state::ended; }
    /// Why the job has ended or is ending, or nothing while it lives.
    std::optional<failure_report> why_ended() const;

    const std::shared_ptr<front_end_queue>& front_end() const { return m_front_end; }
    const cell_options& options() const { return m_options; }
    /// The results that the cell has after the first `seen` parcels, which it then counts too. Those of a cell that may
    /// restart are left out, since a later attempt would replace them.
    std::vector<parcel> new_results(std::size_t& seen) const;
    const node_table& nodes() const { return m_nodes; }
    const process_table& processes() const { return m_processes; }

private:
    enum class state : std::uint8_t
    {
        serving,
        /// The ranks have been told to exit.
        shutting_down,
        /// The job cannot go on, and the agents are letting their ranks save.
        winding_down,
        /// The agents have been told to stop.
        closing,
        ended
    };

    cell_run* running_cell() const;
    task* task_of(int process) const;
    void add_sources(cell_request& request);
    void on_output(const from_agent::output& output);
    void take(const agent_listener::incoming& from, const from_agent::message& message, time_point now);
    void on_report(int id, const from_rank::message& report, time_point now);
    void on_exit(const from_agent::exited& exited, time_point now);
    void on_memory_use(const from_agent::memory_use& measured);
    void advance(time_point now);
    void advance_cell(cell_run& cell, time_point now);
    void watch_between_cells(time_point now);
    void advance_ending(time_point now);
    void wind_down(time_point now);
    time_point gives_up_on_agents_at() const;
    void close(time_point now);

    launcher& m_launcher;
    cell_options m_options;
    outbox m_outbox;
    node_table m_nodes;
    process_table m_processes;
    data_relay m_relay{m_nodes, m_outbox};
    node_survey m_survey{m_nodes, m_relay, m_outbox};
    job_tables m_tables{
        .nodes = m_nodes, .processes = m_processes, .relay = m_relay, .survey = m_survey, .outgoing = m_outbox};
    std::unique_ptr<cell_run> m_cell;
    std::unique_ptr<inner_cell> m_inner;
    std::shared_ptr<front_end_queue> m_front_end = std::make_shared<front_end_queue>();
    /// The processes that have sent a message for the front end.
    std::set<int> m_writers;
    int m_cells = 0;
    /// The code of all the job's cells, since a group's stacks go through its earlier cells too.
    std::shared_ptr<cell_sources> m_sources = std::make_shared<cell_sources>();

    state m_state = state::serving;
    /// The plan for the job's end, which has steps only while the job is shutting down or closing.
    stop_plan m_ending;
    /// Why the agents went away, or had to be sent away.
    std::string m_lost;
    bool m_launcher_told_loss = false;
    std::optional<failure_report> m_death_between_cells;
    bool m_ended_during_cell = false;
    time_point m_heartbeat_at = never;
    time_point m_wound_down_at = never;
    int m_interrupts_since = 0;
};
} // namespace xdist
