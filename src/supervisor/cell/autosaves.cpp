#include "supervisor/cell/autosaves.hpp"

namespace xdist
{
namespace
{
/// The training may stand still for a fiftieth of its time.
constexpr int least_work_for_a_pause = 50;
} // namespace

void autosaves::on_first_step(time_point now)
{
    if (m_round == 0 && m_due_at == never && m_cell.request.options.autosave)
    {
        m_due_at = now + interval();
    }
}

void autosaves::take(int process, const from_rank::steps_made& answer)
{
    if (m_vote && answer.request == m_request)
    {
        m_vote->take(process, answer);
    }
}

void autosaves::take(int process, const from_rank::autosaved& report)
{
    if (report.round == m_round && m_saving.erase(process) > 0)
    {
        m_steps.insert(report.step);
        m_longest_pause = std::max<clock::duration>(m_longest_pause, std::chrono::milliseconds(report.pause_ms));
    }
}

void autosaves::tick(const std::vector<task>& ranks, time_point now)
{
    if (now < m_due_at && m_request == 0)
    {
        return;
    }
    std::vector<int> training;
    for (const auto& one : ranks)
    {
        if (one.is_in_cell() && one.is_training)
        {
            training.push_back(one.process);
        }
        else if (m_saving.erase(one.process) > 0)
        {
            m_steps.insert(-1);
            m_vote ? m_vote->leave_out(one.process) : void();
        }
    }
    if (m_request != 0 && m_saving.empty())
    {
        end_round(training, now);
    }
    else if (now >= m_due_at)
    {
        begin_round(training, now);
    }
    else if (m_vote && m_vote->is_complete())
    {
        m_cell.job.processes.tell(training, to_rank::land_at{.step = m_vote->step(), .round = m_round});
        m_vote.reset();
    }
}

void autosaves::begin_round(const std::vector<int>& training, time_point now)
{
    ++m_round;
    m_request = m_cell.job.outgoing.new_request();
    m_vote.emplace(training);
    m_saving = {training.begin(), training.end()};
    m_steps.clear();
    m_longest_pause = {};
    // A rank that makes no more steps must not keep its peers from being saved again.
    m_due_at = now + interval() + 2min;
    m_cell.job.processes.tell(training, to_rank::count_steps{.request = m_request});
}

void autosaves::end_round(const std::vector<int>& training, time_point now)
{
    if (m_steps.size() == 1 && *m_steps.begin() >= 0)
    {
        m_cell.job.processes.tell(training, to_rank::drop_autosaves{.cell = m_cell.number, .before_round = m_round});
    }
    m_request = 0;
    m_vote.reset();
    m_due_at =
        m_cell.request.options.autosave ? now + std::max(interval(), least_work_for_a_pause * m_longest_pause) : never;
}
} // namespace xdist
