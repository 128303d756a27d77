#include "supervisor/inner/inner_cell.hpp"

#include <algorithm>

#include "errors.hpp"

namespace xdist
{
inner_cell::inner_cell(int number, cell_request request, std::shared_ptr<event_log> log, const job_tables& job,
                       time_point now)
    : m_run(number, std::move(request), std::move(log), job, now), m_meeting(job.processes, job.outgoing),
      m_explain_wait_at(now + 1s)
{
}

task* inner_cell::task_of(int process)
{
    auto* one = m_run.task_of(process);
    const bool is_inside =
        one != nullptr && one->selected && one->state != task::phase::starting && one->stage == task::progress::working;
    return is_inside ? one : nullptr;
}

bool inner_cell::on_report(int process, const from_rank::message& report, time_point now)
{
    if (const auto* at = std::get_if<from_rank::at_step>(&report))
    {
        m_meeting.on_report(process, *at);
    }
    auto* reporter = m_run.task_of(process);
    if (reporter == nullptr)
    {
        return false;
    }
    if (const auto* asked = std::get_if<from_rank::before_collective>(&report);
        asked != nullptr && asked->cell == m_run.context().number)
    {
        m_before_collective[reporter->index] = *asked;
    }
    return m_run.on_report(*reporter, report, now);
}

void inner_cell::on_exit(time_point now)
{
    m_meeting.end();
    if (has_launched())
    {
        end("a rank of the job ended while this cell ran", now);
    }
}

void inner_cell::tick(const cell_run* outer, time_point now)
{
    const auto& name = m_run.context().request.options.into;
    // A job that is restarting will come to new steps.
    const bool is_job_over = outer == nullptr || (outer->is_stopping() && (has_launched() || !outer->can_restart()));
    if (is_job_over)
    {
        end(fmt::format("the job '{}{}", name,
                        has_launched() ? "' ended while this cell ran"
                                       : "' ended before another step, so this cell did not run"),
            now);
    }
    if (has_finished())
    {
        return;
    }
    if (!has_launched())
    {
        wait_for_step(*outer, now);
    }
    if (has_finished())
    {
        return;
    }
    m_run.tick(now);
    answer_collectives();
    if (m_run.current_state() == cell_run::state::needs_job_to_end)
    {
        end("A rank is still in this cell, and the job goes on when it has left.", now);
    }
    if (m_run.is_stopping() && !has_launched())
    {
        end("It had not begun, and the job goes on.", now);
    }
    if (has_finished())
    {
        m_meeting.end();
    }
}

void inner_cell::wait_for_step(const cell_run& outer, time_point now)
{
    const auto& options = m_run.context().request.options;
    const auto count = static_cast<int>(outer.ranks().size());
    std::map<int, int> ranks;
    // The job is not held up while the cell's data is on its way.
    bool can_meet = count > 0 && !outer.is_stopping() && !m_run.is_stopping() && m_run.prepare_nodes();
    if (has_finished())
    {
        return;
    }
    for (const auto& one : outer.ranks())
    {
        const bool is_selected = is_among(options.ranks, one.index, count);
        can_meet = can_meet && !one.has_exited() && one.has_names && (one.is_in_cell() || !is_selected);
        // A peer that went on would wait inside its next collective, and that ends the job once it times out.
        if (is_selected || (one.trains_with_peers && one.is_in_cell() && !m_meeting.has_tried_every_way()))
        {
            ranks[one.process] = one.index;
        }
    }
    try
    {
        if (count > 0)
        {
            check_indices(options, count);
        }
    }
    catch (const usage_error& error)
    {
        end(error.what(), now);
        return;
    }
    m_meeting.tick(can_meet ? ranks : std::map<int, int>(), now);
    if (m_meeting.have_all_arrived())
    {
        m_run.launch(now);
        return;
    }
    const auto reason = fmt::format("waiting for the next optimizer step or report() in '{}'{}{}", options.into,
                                    m_meeting.obstacle().empty() ? "" : ": ", m_meeting.obstacle());
    if (now >= m_explain_wait_at && reason != m_explained)
    {
        m_run.context().log->append(event::waiting{m_explained = reason});
    }
}

std::optional<std::string> inner_cell::why_no_collective() const
{
    const auto& [first, asked] = *m_before_collective.begin();
    for (const auto& one : m_run.ranks())
    {
        const auto found = m_before_collective.find(one.index);
        if (!one.selected)
        {
            return fmt::format("ranks= leaves out rank {}", one.index);
        }
        if (!one.is_active() || one.stage != task::progress::working)
        {
            return fmt::format("rank {} has left this cell", one.index);
        }
        if (found != m_before_collective.end() && found->second.call != asked.call)
        {
            return fmt::format("rank {} calls {} where rank {} calls {}", first, asked.call, one.index,
                               found->second.call);
        }
    }
    return m_run.is_stopping() || has_finished() ? std::optional("this cell is being stopped") : std::nullopt;
}

void inner_cell::answer_collectives()
{
    if (m_before_collective.empty())
    {
        return;
    }
    const auto refusal = why_no_collective();
    if (refusal || m_before_collective.size() == m_run.ranks().size())
    {
        for (const auto& [rank, asked] : std::exchange(m_before_collective, {}))
        {
            m_run.answer(rank, {.request = asked.request, .text = refusal});
        }
    }
}

void inner_cell::end(const std::string& why, time_point now)
{
    if (!has_finished())
    {
        // A rank that waits before a collective has to hear that no peer will come.
        m_run.end(why, "", now);
        answer_collectives();
        m_meeting.end();
    }
}

time_point inner_cell::next_deadline(time_point now) const
{
    if (has_finished() || has_launched())
    {
        return has_finished() ? never : m_run.next_deadline(now);
    }
    return std::min(
        {m_run.next_deadline(now), m_meeting.next_deadline(), m_explained.empty() ? m_explain_wait_at : never});
}
} // namespace xdist
