#include "background/cell_inside_job.hpp"

#include "store/record.hpp"

namespace xdist
{
cell_inside_job::cell_inside_job(const stored_job& job, const cell_request& request)
    : m_job_name(job.name()), m_connection(connect_to(job))
{
    m_connection.send(to_background::from_request(request));
    await_answer(m_connection, m_job_name, clock::now() + 30s);
}

bool cell_inside_job::wait_for_events(time_point deadline)
{
    if (m_log->is_full())
    {
        wait_readable(-1, std::min(deadline, clock::now() + 2ms));
        return true;
    }
    if (const auto message = m_connection.receive(deadline))
    {
        take(*message);
        return true;
    }
    if (m_connection.is_closed())
    {
        fail(fmt::format("the supervisor of the job '{}' went away during this cell", m_job_name));
    }
    return m_connection.is_closed();
}

void cell_inside_job::take(const from_background::message& message)
{
    const overloaded act_on{[&](const from_background::events& sent)
                            {
                                auto records = sent.records;
                                while (const auto one = take_record(records))
                                {
                                    if (auto what = event_in(*one); !std::holds_alternative<event::ended>(what))
                                    {
                                        m_log->append(std::move(what));
                                    }
                                }
                            },
                            [&](const from_background::outcome& offered) { end(take_offered(offered)); },
                            [&](const from_background::refused& refusal) { fail(refusal.why); },
                            [](const auto& /*unasked_for*/)
                            { throw protocol_error("a supervisor answered out of turn"); }};
    std::visit(act_on, message);
}

void cell_inside_job::answer(int task_index, const to_rank::answer& given)
{
    m_connection.send(to_background::answer{.task = task_index, .request = given.request, .text = given.text});
}

void cell_inside_job::end(cell_outcome outcome)
{
    if (!m_log->has_ended())
    {
        m_outcome = std::move(outcome);
        m_connection = job_connection(descriptor());
        m_log->append(event::ended{.succeeded = m_outcome.result.how == verdict::ending::ok});
    }
}

void cell_inside_job::fail(const std::string& why)
{
    cell_outcome outcome;
    outcome.result = {.how = verdict::ending::failed, .report = {.headline = why, .details = "", .cause = {}}};
    end(std::move(outcome));
}

cell_outcome cell_inside_job::take_outcome()
{
    fail("the cell was abandoned");
    return std::move(m_outcome);
}
} // namespace xdist
