#include "background/client.hpp"

#include <thread>

#include "platform/network.hpp"
#include "platform/process.hpp"

namespace xdist
{
job_status status_of(const stored_job& job, std::optional<std::uint64_t> first_event)
{
    job_status status;
    // The supervisor is looked at first, since it stores the outcome before it ends.
    const bool has_supervisor = job.has_supervisor();
    if (job.has_outcome())
    {
        status.state = job_status::phase::stored;
        status.outcome = job.outcome();
        return status;
    }
    status.state = has_supervisor ? job_status::phase::running : job_status::phase::lost;
    if (!has_supervisor || !first_event || !job.is_background())
    {
        return status;
    }
    job_connection link(connect_to_own_user(job.socket()));
    link.send(to_background::read_unwritten{.first = *first_event});
    const auto answer = link.await(clock::now() + 2s);
    if (const auto* unwritten = answer ? std::get_if<from_background::unwritten>(&*answer) : nullptr)
    {
        status = {.state = unwritten->ending.empty() ? job_status::phase::running : job_status::phase::held,
                  .outcome = unwritten->ending,
                  .disk_problem = unwritten->problem,
                  .unwritten_events = unwritten->records};
    }
    return status;
}

job_status status_of(const stored_job& job)
{
    return status_of(job, std::numeric_limits<std::int64_t>::max());
}

std::string describe_loss(const stored_job& job)
{
    if (job.was_deleted())
    {
        return job.describe_damage("", "");
    }
    return fmt::format("the job '{}' is lost: its supervisor was killed, or its machine was restarted", job.name());
}

void check_name_is_free(const job_store& store, const std::string& name)
{
    if (is_run_id(name))
    {
        throw usage_error(fmt::format("background={}: names of that form are for foreground cells' runs", name));
    }
    if (const auto old = store.find(name); old && status_of(*old).state == job_status::phase::held)
    {
        throw usage_error(fmt::format("the job '{}' has ended, and its results are only in memory. Run %distributed "
                                      "attach {} to get them, and then %distributed forget {}",
                                      name, name, name));
    }
    store.check_is_free(name);
}

void start_background_job(const cell_request& request, const fs::path& agent_program)
{
    auto sockets = make_socket_pair();
    const auto program = agent_program.parent_path() / "xdistributed-background";
    // The program forks at once, so this call waits only for its first process.
    wait_for(spawn({program, agent_program}, request.program.variables, {sockets.theirs.get(), -1, -1}));
    sockets.theirs.close();
    job_connection link(std::move(sockets.ours));
    link.send(to_background::from_request(request));
    await_answer(link, request.options.background, never);
}

job_connection connect_to(const stored_job& job)
{
    job_connection link(connect_to_own_user(job.socket()));
    if (!link.is_closed())
    {
        return link;
    }
    if (!job.is_running())
    {
        throw usage_error(
            fmt::format("the job '{}' has ended; %distributed attach {} shows how", job.name(), job.name()));
    }
    if (!job.is_background())
    {
        throw usage_error(fmt::format("'{}' is a cell in the foreground of some kernel; use its Stop", job.name()));
    }
    const auto host = job.facts().host;
    throw usage_error(fmt::format("the job '{}' {}", job.name(),
                                  host == host_name()
                                      ? "cannot be reached through " + (job.shown_folder() / "socket").string()
                                      : fmt::format("is supervised on {}, and can be reached only from there", host)));
}

from_background::message await_answer(job_connection& link, const std::string& job_name, time_point deadline)
{
    auto answer = link.await(deadline);
    if (!answer)
    {
        throw usage_error(fmt::format("the supervisor of the job '{}{}", job_name,
                                      link.is_closed() ? "' has ended" : "' does not answer"));
    }
    if (const auto* refusal = std::get_if<from_background::refused>(&*answer))
    {
        throw usage_error(refusal->why);
    }
    return std::move(*answer);
}

cell_outcome take_offered(const from_background::outcome& offered)
{
    const auto load = [](const std::string& path) { return std::make_shared<mapping>(path); };
    const auto records = load(offered.path);
    return read_outcome({records, records->view()}, load);
}

void ask_to_stop(const stored_job& job)
{
    try
    {
        auto link = connect_to(job);
        link.send(to_background::stop{});
        await_answer(link, job.name(), clock::now() + 10s);
    }
    catch (const usage_error&)
    {
        if (job.is_running())
        {
            throw;
        }
    }
}

void forget_job(const job_store& store, const std::string& name)
{
    const auto job = store.open(name);
    if (status_of(job).state == job_status::phase::held)
    {
        connect_to(job).send(to_background::drop_outcome{});
        for (const auto deadline = clock::now() + 10s; job.is_running() && clock::now() < deadline;)
        {
            std::this_thread::sleep_for(10ms);
        }
    }
    store.remove(name);
}
} // namespace xdist
