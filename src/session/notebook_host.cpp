#include "session/notebook_host.hpp"

#include <unistd.h>

namespace xdist
{
void notebook_host::begin()
{
    m_status.state = task_status::phase::running;
    m_status.device = "the notebook";
    m_status.started_at = clock::now();
    m_log->append(event::launched{.tasks = 1});
    m_log->append(event::task_changed{m_status});
}

void notebook_host::report(strings names, std::string rows)
{
    m_log->append(event::metrics{.task = 0, .names = std::move(names), .rows = shared_bytes(std::move(rows))});
}

void notebook_host::end(const std::string& error, bool was_interrupted)
{
    if (m_log->has_ended())
    {
        return;
    }
    m_status.state = task_status::phase::done;
    if (!error.empty())
    {
        m_status.state = was_interrupted ? task_status::phase::stopped : task_status::phase::failed;
        m_verdict.how = was_interrupted ? verdict::ending::interrupted : verdict::ending::failed;
        m_verdict.report.headline = error;
    }
    m_status.ended_at = clock::now();
    m_log->append(event::task_changed{m_status});
    m_log->append(event::ended{.succeeded = error.empty()});
}

cell_outcome notebook_host::take_outcome()
{
    end("the cell was abandoned", true);
    cell_outcome outcome;
    outcome.request = m_request;
    outcome.result = m_verdict;
    outcome.tasks.emplace_back(m_status).pid = getpid();
    return outcome;
}
} // namespace xdist
