#pragma once

#include <deque>

#include "supervisor/cell/trial.hpp"
#include "supervisor/diagnosis/rank_watch.hpp"

namespace xdist
{
/// One try at a cell. An attempt starts the trials in order as slots come free, and passes each process's news to its
/// trial. With `restarts=`, another attempt follows a failure.
class attempt
{
public:
    attempt(cell_context& cell, time_point now);

    /// Null unless the process has a live task.
    task* task_of(int process);
    /// The next three methods take a task that `task_of` gave.
    trial& trial_of(const task& one) { return *m_by_process.at(one.process).first; }
    void on_report(task& reporter, const from_rank::message& report, time_point now);
    void on_exit(task& ended, time_point now);

    void take_arrivals(time_point now);
    /// `index` is a `shown_index`.
    void answer(int index, const to_rank::answer& given);
    /// Stops the trials that run, and starts no other.
    void stop(stop_reason reason, time_point now);
    void hurry(bool still_saves, time_point now);
    void leave_ranks_alone();
    void tick(time_point now);
    time_point next_deadline(time_point now) const;
    void give_up(time_point now);

    /// Null unless the attempt has one trial, and that trial is stopping. Its failure is then the cell's failure.
    const trial_stop* stop_of_only_trial() const;
    bool is_awaited() const;
    bool any_live(const std::function<bool(const task&)>& holds) const;
    std::size_t live_count() const { return m_by_process.size(); }
    /// The ranks of the first trial, which is the only trial unless the cell is a sweep.
    const std::vector<task>& ranks() const { return m_trials.front().ranks(); }
    /// The tasks as the cell's readers know them.
    std::vector<task> shown_tasks() const;
    /// The shown tasks that were killed while they handled a stop or saved.
    std::vector<int> cut_short() const;

private:
    void fill_free_slots(time_point now);

    cell_context& m_cell;
    std::deque<trial> m_trials;
    std::size_t m_started = 0;
    bool m_is_stopped = false;
    /// A sweep can have thousands of trials and few live ones, so frequent checks look only at the live trials.
    std::vector<trial*> m_live;
    std::map<int, std::pair<trial*, task*>> m_by_process;
    /// The first slot of each run of slots that can take a trial.
    std::set<int> m_free_slots;
    rank_watch m_watch;
};
} // namespace xdist
