#pragma once

#include "supervisor/cell/autosaves.hpp"
#include "supervisor/cell/cell_context.hpp"
#include "supervisor/cell/shared_work.hpp"
#include "supervisor/stops/step_landing.hpp"
#include "supervisor/stops/trial_stop.hpp"

namespace xdist
{
/// Ranks that share a rendezvous, and so start, fail and stop together. An ordinary cell has one trial, and a sweep one
/// for each item. A trial turns what the ranks' processes do into the states of their tasks.
class trial
{
public:
    trial(cell_context& cell, int index);

    /// Takes a process in each slot from `first_slot` on.
    void start(int first_slot, time_point now);
    void on_output(task& writer, process_stream stream, const shared_bytes& bytes);
    void on_report(task& reporter, const from_rank::message& report, time_point now);
    /// Unlike other reports, these two change no task, and come too often to be published.
    void on_claim(const task& one, const from_rank::claim& report);
    void on_pass_on(const task& one, const from_rank::pass_on& report);
    void on_arrival(task& sender, data_transfer::arrival arrived, time_point now);
    void on_exit(task& ended, time_point now);
    /// A trial that is stopping already keeps its first reason.
    void stop(stop_reason reason, time_point now);
    /// For a second Stop, which `still_saves`, and for a third.
    void hurry(bool still_saves, time_point now);
    void tick(time_point now);
    time_point next_deadline(time_point now) const;
    /// Ends the live tasks as stopped, for a cell that can wait for them no longer.
    void give_up(time_point now);

    int index() const { return m_index; }
    std::vector<task>& ranks() { return m_ranks; }
    const std::vector<task>& ranks() const { return m_ranks; }
    bool is_live() const { return std::ranges::any_of(m_ranks, &task::is_live); }
    /// Whether the cell has to wait for a rank that may still answer.
    bool is_awaited() const;
    const std::optional<trial_stop>& current_stop() const { return m_stop; }
    /// The index that events give this rank.
    int shown_index(const task& one) const { return m_cell.shows_trials() ? m_index : one.index; }

private:
    int shown_member(const task& one) const { return m_cell.shows_trials() ? one.index : 0; }
    void send_cell();
    void take(task& one, const from_rank::started& report, time_point now);
    void take(task& one, const from_rank::error& report, time_point now);
    void take(task& one, const from_rank::finished& report, time_point now);
    void fail(task& one, failure fault, time_point now);
    void end_landing(time_point now);
    void take_steps(task& one, const from_rank::message& report, time_point now);
    void settle_spares(time_point now);
    void publish(const task& one);

    cell_context& m_cell;
    int m_index;
    std::vector<task> m_ranks;
    autosaves m_autosaves{m_cell};
    shared_work m_shared_work{m_cell};
    /// A Stop waits in `m_landing` until the ranks are at a step.
    std::optional<step_landing> m_landing;
    stop_reason m_landing_for = stop_reason::interrupt;
    std::optional<trial_stop> m_stop;
};
} // namespace xdist
