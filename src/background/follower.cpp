#include "background/follower.hpp"

#include "store/saves.hpp"

#include <algorithm>

namespace xdist
{
job_follower::job_follower(stored_job job, event_reader::extent wanted)
    : m_job(std::move(job)), m_facts(m_job.facts()), m_options(m_job.options()), m_reader(m_job.folder(), wanted)
{
}

bool job_follower::read(std::vector<event::any>& events)
{
    if (has_ended())
    {
        return false;
    }
    const bool asks = clock::now() >= m_ask_supervisor_at;
    // The status is taken first, so that the read below gets every event that came before that status.
    const auto status = status_of(m_job, asks ? std::optional(m_reader.next_number()) : std::nullopt);
    m_ask_supervisor_at = asks ? clock::now() + 500ms : m_ask_supervisor_at;
    const auto before = events.size();
    const bool has_more = read_events(status, events);
    std::for_each(events.begin() + static_cast<std::ptrdiff_t>(before), events.end(),
                  std::bind_front(&job_follower::note_tasks, this));
    if (!has_more && status.state != job_status::phase::running)
    {
        end(status, events);
    }
    return has_more;
}

bool job_follower::read_events(const job_status& status, std::vector<event::any>& events)
{
    if (m_reader.read(events))
    {
        return true;
    }
    const auto next = m_reader.next_number();
    auto unwritten = status.unwritten_events;
    m_reader.read_records(unwritten, events);
    if (status.state == job_status::phase::running && !status.disk_problem.empty() &&
        !std::exchange(m_has_told_of_disk, true))
    {
        events.emplace_back(event::notice{
            fmt::format("the job cannot write to {} ({}). It goes on, and keeps its latest output in memory",
                        m_job.shown_folder().string(), status.disk_problem)});
    }
    return m_reader.next_number() != next;
}

void job_follower::note_tasks(const event::any& what)
{
    if (const auto* launched = std::get_if<event::launched>(&what))
    {
        m_tasks.resize(static_cast<std::size_t>(launched->tasks));
    }
    if (const auto* changed = std::get_if<event::task_changed>(&what))
    {
        m_tasks.at(static_cast<std::size_t>(changed->status.index)) = changed->status;
    }
}

void job_follower::end(const job_status& status, std::vector<event::any>& events)
{
    stored_ending ending{.how = verdict::ending::failed, .report = {}, .at = m_job.last_seen_at()};
    ending.report.headline = describe_loss(m_job);
    try
    {
        auto records = status.outcome;
        ending = status.state == job_status::phase::lost ? ending : read_ending(records);
    }
    catch (const protocol_error& error)
    {
        ending.report.headline = m_damage = m_job.describe_damage("outcome", error.what());
    }
    m_reader.check_count(ending.events, events);
    for (auto& one : m_tasks)
    {
        if (one.is_active())
        {
            one.state = task::phase::stopped;
            one.ended_at = std::max(ending.at, one.started_at);
            events.emplace_back(event::task_changed{one});
        }
    }
    if (status.state == job_status::phase::held)
    {
        events.emplace_back(event::notice{fmt::format("the job's results could not be written to {} ({}). They are "
                                                      "kept in memory, and are written when there is room",
                                                      m_job.shown_folder().string(), status.disk_problem)});
    }
    events.emplace_back(event::ended{.succeeded = ending.how == verdict::ending::ok, .at = ending.at});
    m_ending = ending;
}

cell_outcome job_follower::outcome() const
{
    if (m_job.is_running())
    {
        job_connection link(connect_to_own_user(m_job.socket()));
        link.send(to_background::read_outcome{});
        try
        {
            return take_offered(
                std::get<from_background::outcome>(await_answer(link, m_job.name(), clock::now() + 10min)));
        }
        catch (const usage_error&)
        {
            // The supervisor may just have found room on the disk, and ended.
            if (m_job.is_running())
            {
                throw;
            }
        }
    }
    try
    {
        if (m_job.has_outcome())
        {
            return read_outcome(m_job.outcome(), std::bind_front(&save_folder::load_parcel, save_folder(m_job)));
        }
        return outcome_from_files(describe_loss(m_job));
    }
    catch (const protocol_error& error)
    {
        return outcome_from_files(m_job.describe_damage("outcome", error.what()));
    }
}

/// Each entry names its owner, so the results that were stored before a crash can still be had.
cell_outcome job_follower::outcome_from_files(const std::string& headline) const
{
    cell_outcome outcome;
    outcome.result = {.how = verdict::ending::failed, .report = {.headline = headline, .details = "", .cause = {}}};
    std::map<int, entry> latest_results;
    for (const auto& saved : save_folder(m_job).list())
    {
        const bool is_parcel = saved.what == entry::kind::results && saved.where != entry::place::blobs;
        if (is_parcel && !saved.names.empty() && saved.attempt >= latest_results[saved.task].attempt)
        {
            latest_results[saved.task] = saved;
        }
    }
    const auto count = m_options.is_sweep() ? m_facts.items.size() : m_tasks.size();
    for (int index = 0; std::cmp_less(index, count); ++index)
    {
        auto& one = outcome.tasks.emplace_back(
            std::cmp_less(index, m_tasks.size()) ? m_tasks[static_cast<std::size_t>(index)] : task_status());
        one.index = index;
        const auto& results = latest_results[index].file;
        load_parcels(one, 0, results, {}, std::bind_front(&save_folder::load_parcel, save_folder(m_job)), outcome);
        const auto share = share_of(m_options, m_options.is_sweep() ? 0 : index, static_cast<int>(count));
        if (one.state == task::phase::done && share.is_owed() && results.empty())
        {
            one.state = task::phase::stopped;
        }
        if (m_options.is_sweep() && results.empty() && !one.own_error && one.state != task::phase::done)
        {
            one.own_error = {.headline = fmt::format("trial {}: {}", index,
                                                     one.problem.empty() ? headline : std::string(trim(one.problem))),
                             .details = "",
                             .rank = index,
                             .cause = {}};
        }
    }
    return outcome;
}
} // namespace xdist
