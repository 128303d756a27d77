#include "run/job.hpp"

#include "platform/signals.hpp"
#include "slurm/srun.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr auto node_silence_limit = 15s;

std::string last_words(const fleet::process& dead)
{
    std::string text;
    for (const auto& [stream, bytes] : dead.held.pieces())
    {
        text += stream == 0 ? "" : bytes;
    }
    text.erase(0, text.size() - std::min<std::size_t>(text.size(), 2000));
    return trim(text).empty() ? "" : concat("Its last words:\n", trim(text), '\n');
}
} // namespace

job::job(const settings& wanted)
    : m_link(wanted.agent_program, wanted.folder, wanted.options, wanted.launch.variables),
      m_fleet(m_link, wanted.options, wanted.launch, wanted.plan,
              wanted.folder.parent_path().filename().string() + '-' + wanted.folder.filename().string())
{
    if (wanted.stand_by_for)
    {
        // Not at once: the imports would compete with the reply to the cell that has just ended.
        m_stand_by_at = clock::now() + 30ms;
        m_expires_at = clock::now() + *wanted.stand_by_for;
    }
    const signals_blocked for_the_new_thread;
    m_thread = std::thread(&job::serve, this);
}

job::~job()
{
    {
        const std::scoped_lock held(m_lock);
        m_is_wanted = false;
    }
    m_link.wake();
    m_thread.join();
}

bool job::submit(cell_request& request, const fs::path& log_folder, strings prefetch)
{
    const std::scoped_lock held(m_lock);
    if (m_ended || m_fleet.is_disbanding())
    {
        return false;
    }
    const auto now = clock::now();
    if (std::exchange(m_expires_at, never) != never)
    {
        m_stand_by_at = never;
        m_fleet.call_roll();
        m_roll_call_ends = now + 1s;
    }
    m_fleet.set_prefetch(std::move(prefetch));
    // A group's stacks go through the code of its earlier cells too.
    for (auto& [file, source] : *request.sources)
    {
        m_sources->insert_or_assign(file, std::move(source));
    }
    request.sources = m_sources;
    m_run = std::make_unique<run>(std::move(request), m_fleet, log_folder, now);
    m_link.wake();
    return true;
}

std::vector<cell_event> job::wait(time_point deadline, bool& finished)
{
    wait_readable(m_news.get(), deadline);
    const std::scoped_lock held(m_lock);
    m_news.clear();
    finished = m_run->is_finished();
    auto events = m_run->take_events(clock::now());
    // The thread may have stopped reading, and has to learn when the next batch is due.
    if (!finished && !events.empty())
    {
        m_link.wake();
    }
    return events;
}

void job::interrupt()
{
    const std::scoped_lock held(m_lock);
    if (auto* cell = current())
    {
        cell->interrupt(clock::now());
    }
    m_link.wake();
}

void job::answer(int member, const std::optional<std::string>& text)
{
    const std::scoped_lock held(m_lock);
    if (auto* cell = current())
    {
        cell->answer(member, text, clock::now());
    }
    m_link.wake();
}

bool job::awaits_answer(int member) const
{
    const std::scoped_lock held(m_lock);
    return current() != nullptr && current()->is_asking(member);
}

std::unique_ptr<run> job::take_run()
{
    const std::scoped_lock held(m_lock);
    // A cell that is left unfinished would leave its ranks in no known state.
    if (current() != nullptr)
    {
        m_fleet.disband();
        m_link.wake();
    }
    return std::move(m_run);
}

std::optional<failure_report> job::obituary() const
{
    const std::scoped_lock held(m_lock);
    if (m_obituary || !(m_ended || m_fleet.is_disbanding()))
    {
        return m_obituary;
    }
    return failure_report{.headline = m_lost.empty() ? "its ranks were stopped" : m_lost, .details = "", .cause = {}};
}

void job::serve()
{
    std::unique_lock held(m_lock);
    while (!m_ended)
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
            abandon(error.what());
        }
        if (m_run && m_run->has_events(clock::now()))
        {
            m_news.set();
        }
    }
}

void job::wait_for_work(std::unique_lock<std::mutex>& held)
{
    const bool reading = !is_backed_up();
    const auto deadline = next_deadline(clock::now());
    const auto queued = current() != nullptr && clock::now() >= m_ask_queue_at && !m_fleet.is_assembled()
                            ? queued_job(m_link.launcher_output())
                            : "";
    held.unlock();
    const auto reason = queued.empty() ? "" : queue_reason(queued, m_fleet.launch().variables);
    m_link.wait(reading, deadline);
    held.lock();
    if (!queued.empty() && current() != nullptr)
    {
        current()->set_waiting(concat("Slurm job ", queued, " is queued", reason.empty() ? "" : ": ", reason));
        m_ask_queue_at = clock::now() + 3s;
    }
}

void job::take_turn(time_point now)
{
    // Asked first: all that the agents sent before they ended is then received below.
    const auto launcher_exit = m_link.check_launcher();
    try
    {
        receive(now);
        advance(now);
    }
    catch (const std::exception& error)
    {
        lose(error.what());
    }
    if (launcher_exit)
    {
        on_launcher_exit(*launcher_exit, now);
    }
    push_closing(now);
    m_link.flush();
}

void job::abandon(const std::string& why)
{
    m_link.end_launcher(SIGTERM);
    m_ended = true;
    m_lost = "the link to the agent failed: " + why;
    if (auto* cell = current())
    {
        cell->on_disbanded(m_lost, "", clock::now());
    }
}

void job::receive(time_point now)
{
    int node = 0;
    std::string address;
    // Bounded, so that a flood cannot keep the lock from an interrupt.
    for (int count = 0; count < 64 && !is_backed_up(); ++count)
    {
        const auto incoming = m_link.receive(node, address);
        if (!incoming)
        {
            return;
        }
        m_fleet.handle(node, address, *incoming, current(), now);
        if (auto* cell = current())
        {
            m_fleet.deliver_held(*cell, now);
        }
    }
}

void job::advance(time_point now)
{
    if (now >= node_lost_at())
    {
        lose(concat("node ", m_fleet.nodes().quietest()->name, " was lost: nothing has come from it for ",
                    node_silence_limit / 1s, " s, so it is down or the network to it is cut"));
        m_link.end_launcher(SIGTERM);
    }
    if (!m_is_wanted)
    {
        dismiss(now);
        return;
    }
    auto* cell = current();
    if (cell == nullptr)
    {
        watch_between_cells(now);
        return;
    }
    if (now >= m_roll_call_ends)
    {
        m_roll_call_ends = never;
        m_fleet.give_up_on_absent();
    }
    // A group that already runs begins even a cell that is being stopped, since ending the job would end the group.
    if (cell->is_stopping() && !m_has_launched)
    {
        m_fleet.disband();
    }
    if (!cell->is_launched() && !m_fleet.is_disbanding() && m_fleet.is_assembled() && m_fleet.has_all_answered())
    {
        cell->launch(m_fleet.plan(), m_fleet.nodes().names(), now);
        if (!std::exchange(m_has_launched, true))
        {
            for (const auto& notice : m_fleet.plan().notices)
            {
                cell->notice(notice);
            }
        }
        m_fleet.deliver_held(*cell, now);
    }
    cell->tick(now);
    if (cell->is_finished())
    {
        m_fleet.forget_payload();
    }
}

void job::watch_between_cells(time_point now)
{
    if (m_fleet.is_disbanding())
    {
        return;
    }
    if (now >= m_stand_by_at && m_fleet.is_assembled())
    {
        m_stand_by_at = never;
        m_fleet.stand_by();
    }
    for (const auto& [id, process] : m_fleet.processes())
    {
        if (process.ending && !m_obituary)
        {
            m_obituary = {.headline = describe_failure(name_ranks("rank", {id}), *process.ending),
                          .details = last_words(process),
                          .rank = id,
                          .cause = *process.ending};
        }
    }
    if (m_obituary || m_fleet.is_spoilt() || now >= m_expires_at)
    {
        m_fleet.disband();
    }
}

void job::dismiss(time_point now)
{
    // An idle group's ranks get a moment to run their exit handlers and flush their files.
    if (!std::exchange(m_dismissed, true))
    {
        const bool is_idle_group = !m_fleet.options().group.empty() && current() == nullptr;
        m_run.reset();
        m_expires_at = is_idle_group ? now + 2s : now;
        m_stand_by_at = never;
        if (is_idle_group)
        {
            m_fleet.tell_all({{"type", "leave"}});
        }
    }
    if (now >= m_expires_at ||
        std::ranges::all_of(m_fleet.processes(), [](const auto& entry) { return entry.second.ending.has_value(); }))
    {
        m_fleet.disband();
    }
}

time_point job::node_lost_at() const
{
    const auto* node = m_fleet.options().on_slurm() && !m_fleet.is_disbanding() ? m_fleet.nodes().quietest() : nullptr;
    // While the job reads nothing, silence says nothing.
    return node == nullptr || is_backed_up() ? never : node->heard_at + node_silence_limit;
}

void job::lose(const std::string& why)
{
    if (m_lost.empty())
    {
        m_lost = why;
    }
    m_fleet.disband();
}

void job::push_closing(time_point now)
{
    if (!m_fleet.is_disbanding() || (m_force_close_at != never && now < m_force_close_at))
    {
        return;
    }
    // First the agents get time to obey, then the guard is asked, and at last it is killed with its group.
    if (m_force_close_at != never)
    {
        m_link.end_launcher(m_close_attempts++ == 0 ? SIGTERM : SIGKILL);
    }
    m_force_close_at = now + (m_close_attempts == 0 ? 2s : 10s);
}

void job::on_launcher_exit(const exit_status& status, time_point now)
{
    m_ended = true;
    const bool on_slurm = m_fleet.options().on_slurm();
    const auto said = std::string(trim(m_link.launcher_output()));
    const auto remarks = on_slurm && !said.empty() ? concat("srun said:\n", said, '\n') : "";
    if (!m_fleet.is_disbanding() || (on_slurm && m_lost.empty() && contains(said, " CANCELLED AT ")))
    {
        const int signal = status.code > 128 ? status.code - 128 : status.signal;
        if (on_slurm)
        {
            m_lost = why_srun_ended(said);
        }
        else if (!said.empty())
        {
            m_lost = said;
        }
        else
        {
            m_lost =
                concat("the agent that ran the ranks ",
                       signal == 0 ? "was told to end" : "died of " + signal_name(signal), ", and they ended with it");
        }
    }
    if (auto* cell = current())
    {
        cell->on_disbanded(m_lost, remarks, now);
    }
}

time_point job::next_deadline(time_point now) const
{
    const auto deadline = std::min(
        m_force_close_at, current() != nullptr ? std::min(current()->next_tick(now), m_roll_call_ends) : never);
    if (m_fleet.is_disbanding())
    {
        return deadline;
    }
    return std::min({deadline, m_expires_at, m_fleet.is_assembled() ? m_stand_by_at : never, node_lost_at()});
}
} // namespace xdist
