#include "session/job_watch.hpp"

namespace xdist
{
namespace
{
cell_options showing_all(cell_options options)
{
    options.show.reset();
    options.throttle = false;
    options.view = "plain";
    return options;
}
} // namespace

job_watch::job_watch(const stored_job& job)
    : m_follower(job, event_reader::extent::latest),
      m_panel(m_follower.options(), m_follower.facts().items, m_follower.facts().started_at)
{
}

cell_output job_watch::refresh()
{
    // The bound keeps a flood from taking one of the kernel's processors.
    constexpr int most_reads = 8;
    std::vector<event::any> events;
    for (int reads = 0; reads < most_reads && m_follower.read(events); ++reads)
    {
    }
    m_panel.take(events, clock::now());
    return m_panel.render(m_follower.error().headline, clock::now());
}

job_transcript::job_transcript(const stored_job& job, bool follows)
    : m_follows(follows), m_follower(job, follows ? event_reader::extent::all : event_reader::extent::so_far),
      m_view(m_log, showing_all(m_follower.options()), m_follower.facts().items, {.notices = "", .can_clear = false},
             "the job's output", m_follower.facts().started_at)
{
}

std::vector<cell_output> job_transcript::next()
{
    std::vector<event::any> events;
    m_is_at_rest = !m_follower.read(events);
    if (m_is_at_rest && !m_follows && !m_follower.has_ended())
    {
        events.emplace_back(event::ended{});
    }
    for (auto& one : events)
    {
        m_log.append(std::move(one));
    }
    m_view.catch_up(clock::now());
    return m_view.take_output(clock::now());
}
} // namespace xdist
