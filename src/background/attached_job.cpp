#include "background/attached_job.hpp"

namespace xdist
{
bool attached_job::wait_for_events(time_point deadline)
{
    while (!m_log->has_ended())
    {
        std::vector<event::any> events;
        const bool has_more = !m_log->is_full() && m_follower.read(events);
        for (auto& one : events)
        {
            m_log->append(std::move(one));
        }
        if (has_more || !events.empty())
        {
            return true;
        }
        // With no descriptor, `wait_readable` is a sleep that a signal ends.
        const auto look_again_at = std::min(deadline, clock::now() + (m_log->is_full() ? 2ms : 50ms));
        wait_readable(-1, look_again_at);
        if (clock::now() < look_again_at || look_again_at == deadline)
        {
            return false;
        }
    }
    return true;
}

void attached_job::interrupt()
{
    if (!m_log->has_ended())
    {
        m_log->append(event::ended{});
    }
}

cell_outcome attached_job::take_outcome()
{
    interrupt();
    const auto& name = m_follower.job().name();
    cell_outcome outcome;
    if (m_follower.has_ended())
    {
        outcome = m_follower.outcome();
    }
    else
    {
        outcome.result.how = verdict::ending::interrupted;
    }
    if (outcome.result.how == verdict::ending::interrupted)
    {
        outcome.result.report.headline =
            m_follower.has_ended()
                ? fmt::format("the job '{}' was stopped", name)
                : fmt::format("detached from the job '{}', which is not affected. %distributed stop {} stops it", name,
                              name);
    }
    outcome.request.options = m_follower.options();
    return outcome;
}
} // namespace xdist
