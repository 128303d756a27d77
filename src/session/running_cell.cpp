#include "session/running_cell.hpp"

namespace xdist
{
running_cell::running_cell(std::shared_ptr<job> worker, const cell_request& request, const front_end& shown_in,
                           const fs::path& log_folder)
    : m_job(std::move(worker)), m_events(m_job->new_log()),
      m_view(*m_events, request.options, request.items, shown_in, log_folder, clock::now()),
      m_writer(*m_events, log_folder, !request.options.logs.empty()), m_start_writer_at(clock::now() + 20ms)
{
}

std::shared_ptr<running_cell> running_cell::submit(std::shared_ptr<job> worker, cell_request& request,
                                                   const front_end& shown_in, const fs::path& log_folder)
{
    const std::shared_ptr<running_cell> cell(new running_cell(std::move(worker), request, shown_in, log_folder));
    cell->m_is_on_job = cell->m_job->submit(request, cell->m_events);
    return cell->m_is_on_job ? cell : nullptr;
}

running_cell::~running_cell()
{
    if (m_is_on_job)
    {
        take_outcome();
    }
}

std::vector<cell_output> running_cell::wait(time_point deadline, bool& finished)
{
    while (true)
    {
        // The writer goes first at the end, since it may have a notice to add.
        const bool has_ended = m_events->has_ended();
        if (has_ended)
        {
            m_writer.finish();
        }
        const auto now = clock::now();
        m_view.catch_up(now);
        auto batch = m_view.take_output(now);
        finished = has_ended && m_view.has_ended();
        const bool is_question = !batch.empty() && batch.back().what == cell_output::kind::prompt;
        if (!has_ended && !m_writer.has_thread() && (now >= m_start_writer_at || is_question))
        {
            m_writer.start_thread();
        }
        if (has_ended || !batch.empty() || now >= deadline)
        {
            return batch;
        }
        const auto until =
            std::min({deadline, m_view.next_deadline(now), m_writer.has_thread() ? never : m_start_writer_at});
        // An early return without events means a signal, which the caller has to look at.
        if (!m_job->wait_for_events(until) && clock::now() < until)
        {
            return batch;
        }
        // A signal that comes while this thread is busy with a flood cuts no wait short.
        deadline = std::min(deadline, clock::now() + 20ms);
    }
}

bool running_cell::awaits_answer()
{
    m_view.catch_up(clock::now());
    return m_view.open_question() && !m_events->has_ended();
}

void running_cell::answer(const std::optional<std::string>& text)
{
    if (const auto& question = m_view.open_question())
    {
        m_job->answer(question->task, {.request = question->request, .text = text});
    }
    m_view.on_answered(clock::now());
}

cell_outcome running_cell::take_outcome()
{
    m_is_on_job = false;
    return m_job->take_outcome();
}
} // namespace xdist
