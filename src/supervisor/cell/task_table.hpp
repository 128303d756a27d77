#pragma once

#include <functional>
#include <map>

#include "supervisor/cell/task.hpp"

namespace xdist
{
/// A cell's tasks. They start in order, and one is live from its start until its process has exited.
class task_table
{
public:
    using condition = std::function<bool(const task&)>;

    /// Replaces any earlier tasks, none of which may be live.
    void create(std::size_t count, std::size_t per_trial);
    std::size_t waiting() const { return m_tasks.size() - m_started; }
    task& start_next(int slot, int process);
    void on_exit(task& ended);

    /// Null unless the process has a live task.
    task* of_process(int process);
    task& at(int index) { return m_tasks.at(static_cast<std::size_t>(index)); }
    const std::vector<task>& all() const { return m_tasks; }
    /// A sweep can have thousands of tasks and few live ones, so frequent checks look only at these.
    const std::vector<task*>& live() const { return m_live; }
    bool any_live(const condition& holds) const;
    std::vector<int> processes_where(const condition& holds) const;

private:
    std::vector<task> m_tasks;
    std::size_t m_started = 0;
    std::vector<task*> m_live;
    std::map<int, task*> m_by_process;
};
} // namespace xdist
