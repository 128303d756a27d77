#pragma once

#include <mutex>
#include <thread>

#include "run/fleet.hpp"

namespace xdist
{
/// One set of agents and ranks, and the thread that serves them: a fresh cell's, a group's, a sweep's,
/// or standby ranks. The thread runs between cells too, so output never backs up and deaths are seen.
class job
{
public:
    struct settings
    {
        std::string agent_program;
        fs::path folder;
        cell_options options;
        launch_context launch;
        launch_plan plan;
        /// Start the ranks ahead of a cell, and end them after this long without one.
        std::optional<clock::duration> stand_by_for;
    };

    explicit job(const settings& wanted);
    job(const job&) = delete;
    job& operator=(const job&) = delete;
    /// Returns once every process is gone.
    ~job();

    /// False, with `request` untouched, if the job has ended or is ending.
    bool submit(cell_request& request, const fs::path& log_folder, strings prefetch);
    /// The next batch of the current cell's events. It may be empty at the deadline or after a signal.
    std::vector<cell_event> wait(time_point deadline, bool& finished);
    void interrupt();
    void answer(int member, const std::optional<std::string>& text);
    /// False once the member that asked has ended, so that its question is of no more use.
    bool awaits_answer(int member) const;
    /// Hands over the finished cell.
    std::unique_ptr<run> take_run();

    /// Why the job ended between cells, or nothing while it lives.
    std::optional<failure_report> obituary() const;

    template <class Reader>
    auto inspect(const Reader& read) const
    {
        const std::scoped_lock held(m_lock);
        return read(m_fleet);
    }

private:
    void serve();
    void wait_for_work(std::unique_lock<std::mutex>& held);
    void take_turn(time_point now);
    /// For when the agents can no longer be told anything. Their guard ends them.
    void abandon(const std::string& why);
    void receive(time_point now);
    void advance(time_point now);
    void watch_between_cells(time_point now);
    void dismiss(time_point now);
    time_point node_lost_at() const;
    void push_closing(time_point now);
    void lose(const std::string& why);
    void on_launcher_exit(const exit_status& status, time_point now);
    time_point next_deadline(time_point now) const;
    run* current() const { return m_run && !m_run->is_finished() ? m_run.get() : nullptr; }
    bool is_backed_up() const { return current() != nullptr && current()->is_backed_up(); }

    mutable std::mutex m_lock;
    agent_link m_link;
    fleet m_fleet;
    wakeup m_news;
    std::unique_ptr<run> m_run;
    std::shared_ptr<cell_sources> m_sources = std::make_shared<cell_sources>();
    bool m_has_launched = false;
    bool m_is_wanted = true;
    bool m_dismissed = false;

    time_point m_stand_by_at = never;
    time_point m_expires_at = never;
    time_point m_roll_call_ends = never;
    time_point m_ask_queue_at;
    time_point m_force_close_at = never;
    int m_close_attempts = 0;
    std::string m_lost;
    std::optional<failure_report> m_obituary;
    bool m_ended = false;
    std::thread m_thread;
};
} // namespace xdist
