#pragma once

#include <mutex>
#include <thread>

#include "job/cell_host.hpp"
#include "platform/descriptor.hpp"
#include "supervisor/supervisor.hpp"

namespace xdist
{
/// Gives a supervisor its thread, its socket and the time. The thread runs between cells too, so output never backs up
/// and deaths are seen. Any thread may call the methods, and none of them waits for a rank.
class job final : public cell_host
{
public:
    /// Takes over `folder`. Throws if the agents cannot be started, and then leaves nothing behind.
    job(const supervisor::settings& wanted, std::unique_ptr<launcher> agents, const std::string& agent_program,
        const fs::path& folder);
    /// Returns once every process is gone.
    ~job() override;

    std::shared_ptr<event_log> new_log() override;
    bool wait_for_events(time_point deadline) override;
    /// The next five methods call the supervisor's methods of the same names.
    bool submit(cell_request& request, const std::shared_ptr<event_log>& log);
    void interrupt() override;
    void answer(int task_index, const to_rank::answer& given) override;
    cell_outcome take_outcome() override;
    std::optional<failure_report> why_ended() const;

    /// The queue has a lock of its own.
    std::shared_ptr<front_end_queue> front_end() const { return m_supervisor.front_end(); }

    template <class Reader>
    auto inspect(const Reader& read) const
    {
        const std::scoped_lock held(m_lock);
        return read(m_supervisor);
    }

    /// Calls `act` on the supervisor, and then wakes the thread.
    template <class Action>
    auto change(const Action& act)
    {
        const std::scoped_lock held(m_lock);
        m_has_work.set();
        return act(m_supervisor);
    }

private:
    void serve();
    void wait_for_work(std::unique_lock<std::mutex>& held);
    void take_turn(time_point now);
    void receive(time_point now);

    mutable std::mutex m_lock;
    owned_folder m_folder;
    agent_listener m_listener;
    wakeup m_has_work;
    wakeup m_has_events;
    std::unique_ptr<launcher> m_launcher;
    supervisor m_supervisor;
    std::weak_ptr<event_log> m_log;
    time_point m_ask_launcher_at;
    std::thread m_thread;
};
} // namespace xdist
