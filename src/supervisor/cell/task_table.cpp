#include "supervisor/cell/task_table.hpp"

#include <algorithm>

namespace xdist
{
void task_table::create(std::size_t count, std::size_t per_trial)
{
    m_tasks.assign(count, {});
    m_started = 0;
    for (std::size_t index = 0; index < count; ++index)
    {
        m_tasks[index].index = static_cast<int>(index);
        m_tasks[index].trial = static_cast<int>(index / per_trial);
        m_tasks[index].member = static_cast<int>(index % per_trial);
    }
}

task& task_table::start_next(int slot, int process)
{
    auto& next = m_tasks.at(m_started++);
    next.state = task::phase::starting;
    next.slot = slot;
    next.process = process;
    m_live.push_back(m_by_process[process] = &next);
    return next;
}

void task_table::on_exit(task& ended)
{
    ended.stage = task::progress::exited;
    ended.fetches.clear();
    m_by_process.erase(ended.process);
    std::erase(m_live, &ended);
}

task* task_table::of_process(int process)
{
    const auto found = m_by_process.find(process);
    return found == m_by_process.end() ? nullptr : found->second;
}

bool task_table::any_live(const condition& holds) const
{
    return std::ranges::any_of(m_live, [&](const task* one) { return holds(*one); });
}

std::vector<int> task_table::processes_where(const condition& holds) const
{
    std::vector<int> processes;
    for (const auto* one : m_live)
    {
        if (holds(*one))
        {
            processes.push_back(one->process);
        }
    }
    return processes;
}
} // namespace xdist
