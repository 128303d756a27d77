#include "background/job_runner.hpp"

#include "errors.hpp"
#include "job/preparation.hpp"
#include "platform/local_socket.hpp"
#include "store/budget.hpp"
#include "store/facts.hpp"
#include "store/saves.hpp"

namespace xdist
{
job_runner::job_runner(const to_background::cell& sent, const std::string& agent_program)
    : m_store(own_environment(), sent.store)
{
    auto request = to_request(sent);
    request.program.variables = own_environment();
    const auto options = request.options;
    const auto plan = plan_here(options, request.program.variables);
    // Whatever can refuse the cell comes before the name is claimed, which renames an earlier job.
    m_store.set_limit(options.store_limit);
    m_store.check_is_free(options.background);
    auto agents = choose_launcher(options, request.program.variables);
    auto logs = options.logs.empty() ? log_folder() : claim_users_log_folder(options.logs);
    const auto folder = make_private_folder(temp_folder(request.program.variables));
    const supervisor::settings wanted{
        .run_id = folder.filename(), .options = options, .program = request.program, .plan = plan};
    m_job = std::make_unique<job>(wanted, std::move(agents), agent_program, folder);
    m_events = m_job->new_log();
    m_cursor = std::make_unique<event_log::cursor>(*m_events);
    if (!options.logs.empty())
    {
        m_logs.emplace(*m_events, std::move(logs));
    }
    auto created = m_store.create(options.background, facts_of(request, plan.gpus_in_use()),
                                  [&](const stored_job& unlisted) { m_listener = listen_at(unlisted.socket()); });
    m_stored = std::make_unique<stored_job>(std::move(created.job));
    m_lock = std::move(created.lock);
    m_writer = std::make_unique<event_writer>(m_stored->folder(), limits::stored_output, options.nodes.has_value());
    if (!created.earlier_moved_to.empty())
    {
        m_events->append(event::notice{
            fmt::format("the earlier job '{}' is now called '{}'", options.background, created.earlier_moved_to)});
    }
    if (!m_job->submit(request, m_events))
    {
        m_lock.close();
        m_store.remove(options.background);
        throw usage_error(m_job->why_ended().value_or(failure_report()).headline);
    }
}

void job_runner::run()
{
    // The 20 ms pause lets a flood be written in a few large pieces.
    while (m_cursor->wait(20ms))
    {
        if (m_logs)
        {
            m_logs->write_unread();
        }
        for (const auto& one : m_cursor->read())
        {
            take(one.what);
        }
        try_to(
            [&]
            {
                const std::scoped_lock held(m_guard);
                m_writer->write();
            });
        save_new_results();
    }
    // The last events may have come after the logs were written.
    if (m_logs)
    {
        m_logs->write_unread();
        m_logs.reset();
    }
    auto outcome = m_job->take_outcome();
    keep_within_budget(m_store);
    const auto ending = ending_of(outcome, clock::now(), m_writer->next_number());
    {
        const std::scoped_lock held(m_guard);
        m_outcome = std::move(outcome);
    }
    // Each try may fill the disk anew, so the tries get rarer.
    for (clock::duration rest = 1s; !try_to([&] { save_outcome(ending); }) && !m_stored->was_deleted();
         rest = std::min<clock::duration>(2 * rest, 5min))
    {
        {
            const std::scoped_lock held(m_guard);
            m_held = ending;
        }
        if (wait_readable(m_is_dropped.get(), clock::now() + rest))
        {
            // The disk may have had room again since the last try, and this is the last chance.
            try_to([&] { save_outcome(ending); });
            return;
        }
    }
}

void job_runner::take(const event::any& what)
{
    if (const auto* question = std::get_if<event::question>(&what))
    {
        // Nobody may be there for hours, so the rank is told at once that it can get no input.
        m_job->answer(question->task, {.request = question->request, .text = std::nullopt});
        return;
    }
    // The `ended` event is not stored: a reader takes the end from the outcome, and so never sees an end without one.
    if (!std::holds_alternative<event::ended>(what))
    {
        const std::scoped_lock held(m_guard);
        m_writer->add(what);
    }
}

/// Results are stored as they come, so a reboot in the middle of a sweep costs only the running trials.
void job_runner::save_new_results()
{
    std::ranges::move(m_job->inspect([&](const supervisor& core) { return core.new_results(m_parcels_seen); }),
                      std::back_inserter(m_unsaved));
    for (; !m_unsaved.empty() && clock::now() >= m_save_results_at; m_unsaved.pop_front())
    {
        if (!try_to([&] { save_once(m_unsaved.front()); }))
        {
            m_save_results_at = clock::now() + 1min;
            return;
        }
    }
}

std::string job_runner::save_once(const parcel& handed_over)
{
    const auto& id = handed_over.described.id;
    if (!m_files.contains(id))
    {
        m_files.emplace(id, save_folder(*m_stored).store(handed_over.described, *handed_over.data));
    }
    return m_files[id];
}

void job_runner::save_outcome(const stored_ending& ending)
{
    const auto records = to_records(ending, m_outcome, std::bind_front(&job_runner::save_once, this));
    {
        const std::scoped_lock held(m_guard);
        m_writer->write();
    }
    m_writer->wait_for_disk();
    m_stored->save_outcome(records);
}

bool job_runner::try_to(const std::function<void()>& write)
{
    std::string problem;
    try
    {
        write();
    }
    catch (const std::system_error& error)
    {
        problem = error.code().message();
    }
    const std::scoped_lock held(m_guard);
    m_problem = problem;
    return problem.empty();
}

from_background::unwritten job_runner::unwritten(std::uint64_t first) const
{
    const std::scoped_lock held(m_guard);
    return {.problem = m_problem,
            .records = shared_bytes(m_problem.empty() ? "" : m_writer->unwritten(first)),
            .ending = shared_bytes(m_held ? to_records(*m_held) : "")};
}

std::optional<std::pair<stored_ending, cell_outcome>> job_runner::outcome() const
{
    const std::scoped_lock held(m_guard);
    return m_held ? std::optional(std::pair(*m_held, m_outcome)) : std::nullopt;
}
} // namespace xdist
