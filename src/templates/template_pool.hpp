#pragma once

#include <functional>
#include <list>

#include "plan/launch_plan.hpp"
#include "supervisor/request.hpp"
#include "templates/template_process.hpp"

namespace xdist
{
/// A kernel's templates: a set with one for each local rank, for each of the latest kinds of cell.
class template_pool
{
public:
    using namer = std::function<fs::path()>;

    template_pool(std::string agent_program, clock::duration life)
        : m_agent_program(std::move(agent_program)), m_life(life)
    {
    }

    /// Gives the request a template for each slot, and starts those that are missing. Returns why the cell will start
    /// cold or has to wait for new templates, or nothing.
    std::string assign(cell_request& request, const launch_plan& plan, const namer& new_path);
    /// Has the templates of a cell that is likely to come make its imports.
    void prepare(cell_request request, const launch_plan& plan, const namer& new_path);
    /// Returns whether any template was running.
    bool clear();
    /// Some lines for `%distributed status`, or nothing if no template runs.
    std::string describe() const;

private:
    struct template_set
    {
        /// The command, and what else a process inherits besides its variables.
        std::string surroundings;
        environment of_notebook;
        std::vector<environment> by_slot;
        std::list<template_process> processes;
    };

    std::string why_new(const template_set& wanted) const;

    std::string m_agent_program;
    clock::duration m_life;
    /// The latest set comes first.
    std::list<template_set> m_sets;
};

/// Whether that many templates fit in half of the free memory.
bool templates_fit(int count, std::uint64_t free_memory);
} // namespace xdist
