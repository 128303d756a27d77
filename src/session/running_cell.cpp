#include "session/running_cell.hpp"

#include "platform/signals.hpp"

namespace xdist
{
namespace
{
constexpr auto short_time = 20ms;
} // namespace

running_cell::running_cell(std::shared_ptr<cell_host> host, const cell_request& request, const front_end& shown_in,
                           log_folder logs, time_point started_at)
    : m_host(std::move(host)), m_events(m_host->new_log()),
      m_view(*m_events, request.options, request.items, shown_in, logs.path, started_at),
      m_writer(*m_events, std::move(logs))
{
    if (!request.run_id.empty())
    {
        m_recorder.emplace(*m_events, request);
    }
}

std::shared_ptr<running_cell> running_cell::submit(const std::shared_ptr<job>& worker, cell_request& request,
                                                   const front_end& shown_in, log_folder logs)
{
    const std::shared_ptr<running_cell> cell(
        new running_cell(worker, request, shown_in, std::move(logs), clock::now()));
    cell->m_is_on_host = worker->submit(request, cell->m_events);
    return cell->m_is_on_host ? cell : nullptr;
}

std::shared_ptr<running_cell> running_cell::follow(std::shared_ptr<cell_host> host, const cell_request& request,
                                                   const front_end& shown_in, log_folder logs, time_point started_at)
{
    std::shared_ptr<running_cell> cell(
        new running_cell(std::move(host), request, shown_in, std::move(logs), started_at));
    cell->m_is_on_host = true;
    return cell;
}

running_cell::~running_cell()
{
    if (m_is_on_host)
    {
        // Abandoning ends the cell's events, and so the reading thread.
        m_host->abandon();
    }
}

std::vector<cell_output> running_cell::wait(time_point deadline, bool& finished)
{
    // A cell that ends within `short_time` never pays for a reading thread.
    deadline = std::min(deadline, m_reading.valid() ? never : clock::now() + short_time);
    while (true)
    {
        // At the cell's end the log writer reads before the view, since the writer may add a notice.
        const bool has_ended = m_events->has_ended();
        if (has_ended)
        {
            finish_reading();
        }
        const auto now = clock::now();
        std::unique_lock held(m_view_lock);
        m_view.catch_up(now);
        auto batch = m_view.take_output(now);
        finished = has_ended && m_view.has_ended();
        const auto until = std::min(deadline, m_view.next_deadline(now));
        held.unlock();
        if (has_ended)
        {
            return batch;
        }
        // A wait that ends early without events means a signal, which the caller has to look at.
        if (!batch.empty() || now >= deadline || (!m_host->wait_for_events(until) && clock::now() < until))
        {
            keep_reading();
            return batch;
        }
        // The deadline stays near, since a signal that comes while this thread is busy with a flood ends no wait.
        deadline = std::min(deadline, clock::now() + short_time);
    }
}

/// Starts the reading thread, so that ranks can print while the kernel is away, at a prompt or without the GIL.
void running_cell::keep_reading()
{
    if (m_reading.valid())
    {
        if (m_reading.wait_for(0s) == std::future_status::ready)
        {
            m_reading.get();
        }
        return;
    }
    const auto read_until_the_end = [this]
    {
        while (m_writer.wait())
        {
            write_unread();
            const std::scoped_lock held(m_view_lock);
            m_view.catch_up(clock::now());
        }
    };
    try
    {
        const signals_blocked for_the_new_thread;
        m_reading = std::async(std::launch::async, read_until_the_end);
    }
    catch (const std::system_error&)
    {
        // A kernel that cannot start another thread must not lose a group over that.
        write_unread();
    }
}

void running_cell::write_unread()
{
    m_writer.write_unread();
    if (m_recorder)
    {
        const auto take = [&](const supervisor& core) { return core.new_results(m_parcels_seen); };
        m_recorder->catch_up(worker() == nullptr ? std::vector<parcel>() : worker()->inspect(take));
    }
}

void running_cell::finish_reading()
{
    if (m_reading.valid())
    {
        m_reading.get();
    }
    write_unread();
}

bool running_cell::awaits_answer()
{
    const std::scoped_lock held(m_view_lock);
    m_view.catch_up(clock::now());
    return m_view.open_question() && !m_events->has_ended();
}

void running_cell::answer(const std::optional<std::string>& text)
{
    const std::scoped_lock held(m_view_lock);
    if (const auto& question = m_view.open_question())
    {
        m_host->answer(question->task, {.request = question->request, .text = text});
    }
    m_view.on_answered(clock::now());
}

cell_outcome running_cell::take_outcome()
{
    m_is_on_host = false;
    auto outcome = m_host->take_outcome();
    finish_reading();
    m_run = m_recorder ? m_recorder->finish(outcome) : std::nullopt;
    return outcome;
}
} // namespace xdist
