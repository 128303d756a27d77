#include "supervisor/cell/attempt.hpp"

#include "supervisor/cell/shown_trial.hpp"

namespace xdist
{
attempt::attempt(cell_context& cell, time_point now) : m_cell(cell), m_watch(cell, now)
{
    for (int index = 0; std::cmp_less(index, cell.trial_count()); ++index)
    {
        m_trials.emplace_back(cell, index);
    }
    for (int slot = 0; slot < cell.job.nodes.slot_count(); slot += cell.ranks_in_trial())
    {
        m_free_slots.insert(slot);
    }
    fill_free_slots(now);
}

void attempt::fill_free_slots(time_point now)
{
    while (!m_is_stopped && m_started < m_trials.size() && !m_free_slots.empty())
    {
        auto& next = m_trials[m_started++];
        next.start(m_free_slots.extract(m_free_slots.begin()).value(), now);
        m_live.push_back(&next);
        for (auto& one : next.ranks())
        {
            m_by_process[one.process] = {&next, &one};
        }
        for (auto& one : next.ranks())
        {
            if (m_cell.job.processes.at(one.process).ending)
            {
                on_exit(one, now);
            }
        }
    }
}

task* attempt::task_of(int process)
{
    const auto found = m_by_process.find(process);
    return found == m_by_process.end() ? nullptr : found->second.second;
}

void attempt::on_report(task& reporter, const from_rank::message& report, time_point now)
{
    auto& its_trial = trial_of(reporter);
    auto& log = *m_cell.log;
    const int index = its_trial.shown_index(reporter);
    const overloaded act_on{
        [&](const from_rank::display& one) { log.append(event::display{index, one.updates, one.bundle}); },
        [&](const from_rank::clear_output& /*one*/) { log.append(event::clear_output{index}); },
        [&](const from_rank::notice& one) { m_cell.notice(one.text); },
        [&](const from_rank::question& one)
        {
            reporter.question = one.request;
            log.append(event::question{index, one.request, one.prompt, one.password});
        },
        [&](const from_rank::metrics& one) { log.append(event::metrics{index, one.names, one.rows}); },
        [&](const from_rank::replica& one) { m_watch.take(reporter.index, one, its_trial.ranks().size()); },
        [&](const from_rank::position& one) { reporter.is_blocked = m_watch.take(reporter.index, one, now); },
        [&](const from_rank::likeness& one) { m_watch.take(its_trial.index(), reporter.index, one); },
        [&](const from_rank::claim& one) { its_trial.on_claim(reporter, one); },
        [&](const from_rank::pass_on& one) { its_trial.on_pass_on(reporter, one); },
        [](const from_rank::before_collective& /*answered_by_the_inner_cell*/) {},
        [&](const auto& /*about_the_task*/)
        {
            its_trial.on_report(reporter, report, now);
            take_arrivals(now);
        }};
    std::visit(act_on, report);
}

void attempt::take_arrivals(time_point now)
{
    for (auto& arrived : m_cell.transfer.take_arrivals())
    {
        if (auto* sender = task_of(arrived.process))
        {
            trial_of(*sender).on_arrival(*sender, std::move(arrived), now);
        }
    }
}

void attempt::on_exit(task& ended, time_point now)
{
    auto& its_trial = trial_of(ended);
    m_by_process.erase(ended.process);
    its_trial.on_exit(ended, now);
    if (!its_trial.is_live())
    {
        std::erase(m_live, &its_trial);
        m_free_slots.insert(its_trial.ranks().front().slot);
    }
}

void attempt::answer(int index, const to_rank::answer& given)
{
    for (const auto& [process, place] : m_by_process)
    {
        auto& [its_trial, one] = place;
        if (its_trial->shown_index(*one) == index && (!m_cell.shows_trials() || one->question == given.request))
        {
            one->question = 0;
            m_cell.job.processes.tell({process}, given);
            return;
        }
    }
}

void attempt::stop(stop_reason reason, time_point now)
{
    m_is_stopped = true;
    for (auto* one : m_live)
    {
        one->stop(reason, now);
    }
}

void attempt::hurry(bool still_saves, time_point now)
{
    for (auto* one : m_live)
    {
        one->hurry(still_saves, now);
    }
}

void attempt::leave_ranks_alone()
{
    m_is_stopped = true;
    for (const auto& [process, place] : m_by_process)
    {
        place.second->response = std::max(place.second->response, task::stop_response::asked);
    }
}

void attempt::tick(time_point now)
{
    fill_free_slots(now);
    for (auto* one : m_live)
    {
        one->tick(now);
    }
    const bool has_peers = !m_cell.shows_trials() && ranks().size() > 1 && stop_of_only_trial() == nullptr;
    m_watch.tick(has_peers ? &ranks() : nullptr, now);
}

time_point attempt::next_deadline(time_point now) const
{
    auto next = m_watch.next_deadline();
    for (const auto* one : m_live)
    {
        next = std::min(next, one->next_deadline(now));
    }
    return next;
}

void attempt::give_up(time_point now)
{
    for (auto* one : m_live)
    {
        one->give_up(now);
    }
}

const trial_stop* attempt::stop_of_only_trial() const
{
    const auto& stop = m_trials.front().current_stop();
    return m_trials.size() == 1 && stop ? &*stop : nullptr;
}

bool attempt::is_awaited() const
{
    return std::ranges::any_of(m_live, &trial::is_awaited);
}

bool attempt::any_live(const std::function<bool(const task&)>& holds) const
{
    return std::ranges::any_of(m_by_process, [&](const auto& entry) { return holds(*entry.second.second); });
}

std::vector<task> attempt::shown_tasks() const
{
    if (!m_cell.shows_trials())
    {
        return ranks();
    }
    std::vector<task> shown;
    shown.reserve(m_trials.size());
    for (const auto& one : m_trials)
    {
        shown.push_back(task_of_trial(one.index(), one.ranks(), *m_cell.request.sources));
    }
    return shown;
}

std::vector<int> attempt::cut_short() const
{
    std::set<int> shown;
    for (const auto& one : m_trials)
    {
        const auto& stop = one.current_stop();
        for (const int rank : stop ? stop->cut_short() : std::set<int>())
        {
            shown.insert(one.shown_index(one.ranks().at(static_cast<std::size_t>(rank))));
        }
    }
    return {shown.begin(), shown.end()};
}
} // namespace xdist
