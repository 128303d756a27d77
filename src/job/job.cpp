#include "job/job.hpp"

#include "platform/signals.hpp"

namespace xdist
{
job::job(const supervisor::settings& wanted, std::unique_ptr<launcher> agents, const std::string& agent_program,
         const fs::path& folder)
    : m_folder(folder), m_launcher(std::move(agents)), m_supervisor(wanted, *m_launcher, clock::now())
{
    m_launcher->start({.agent_program = agent_program,
                       .folder = folder,
                       .variables = wanted.program.variables,
                       .notebook = wanted.program.notebook},
                      m_listener);
    m_supervisor.front_end()->open([this] { m_has_work.set(); });
    const signals_blocked for_the_new_thread;
    m_thread = std::thread(&job::serve, this);
}

job::~job()
{
    {
        const std::scoped_lock held(m_lock);
        m_supervisor.dismiss(clock::now());
    }
    m_has_work.set();
    m_thread.join();
}

std::shared_ptr<event_log> job::new_log()
{
    return std::make_shared<event_log>([this] { m_has_work.set(); });
}

bool job::submit(cell_request& request, const std::shared_ptr<event_log>& log)
{
    const std::scoped_lock held(m_lock);
    m_log = log;
    const bool was_taken = m_supervisor.submit(request, log, clock::now());
    m_has_work.set();
    return was_taken;
}

void job::interrupt()
{
    change([](supervisor& core) { core.interrupt(clock::now()); });
}

void job::answer(int task_index, const to_rank::answer& given)
{
    change([&](supervisor& core) { core.answer(task_index, given); });
}

cell_outcome job::take_outcome()
{
    const std::scoped_lock held(m_lock);
    auto outcome = m_supervisor.take_outcome(clock::now());
    if (outcome.has_job_ended)
    {
        m_has_work.set();
    }
    return outcome;
}

std::optional<failure_report> job::why_ended() const
{
    const std::scoped_lock held(m_lock);
    return m_supervisor.why_ended();
}

bool job::wait_for_events(time_point deadline)
{
    const bool has_events = wait_readable(m_has_events.get(), deadline);
    m_has_events.clear();
    return has_events;
}

void job::serve()
{
    std::unique_lock held(m_lock);
    while (!m_supervisor.has_ended())
    {
        // An exception that left this thread would end the kernel.
        try
        {
            wait_for_work(held);
            take_turn(clock::now());
        }
        catch (const std::exception& error)
        {
            if (!held)
            {
                held.lock();
            }
            m_supervisor.on_connection_broken(error.what(), clock::now());
        }
        if (const auto log = m_log.lock(); log && log->take_urgency())
        {
            m_has_events.set();
        }
    }
    m_supervisor.front_end()->close();
}

void job::wait_for_work(std::unique_lock<std::mutex>& held)
{
    const auto now = clock::now();
    const bool is_reading = !m_supervisor.is_backed_up();
    const bool is_waiting = m_supervisor.has_cell_waiting_for_nodes();
    const auto deadline = m_supervisor.next_deadline(now);
    held.unlock();
    const auto reason = is_waiting && now >= m_ask_launcher_at ? m_launcher->why_waiting() : "";
    if (reason.empty())
    {
        m_listener.wait({m_has_work.get(), m_launcher->descriptor_to_watch()}, is_reading,
                        std::min(deadline, is_waiting && now < m_ask_launcher_at ? m_ask_launcher_at : never));
        m_has_work.clear();
    }
    held.lock();
    if (!reason.empty())
    {
        m_supervisor.set_waiting(reason);
        m_ask_launcher_at = clock::now() + 3s;
    }
}

void job::take_turn(time_point now)
{
    // The launcher is checked first, so that the agents' last words are received before their end is handled.
    const auto exit = m_launcher->check();
    receive(now);
    if (const auto loss = exit ? "" : m_launcher->loss(); !loss.empty())
    {
        m_supervisor.on_launcher_loss(loss, now);
    }
    m_supervisor.tick(now);
    if (exit)
    {
        m_supervisor.on_agents_gone(*exit, now);
    }
    for (const auto& [node, message] : m_supervisor.take_messages())
    {
        m_listener.send(node, message);
    }
}

void job::receive(time_point now)
{
    // The count is bounded, so that a flood cannot keep the lock from an interrupt.
    for (int count = 0; count < 64; ++count)
    {
        if (m_supervisor.is_backed_up())
        {
            return;
        }
        const auto incoming = m_listener.receive();
        if (!incoming)
        {
            break;
        }
        m_supervisor.on_message(*incoming, now);
    }
    m_supervisor.check_for_lost_nodes(now);
}
} // namespace xdist
