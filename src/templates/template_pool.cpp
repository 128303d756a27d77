#include "templates/template_pool.hpp"

#include <algorithm>

#include "limits.hpp"
#include "platform/memory.hpp"
#include "templates/template_order.hpp"

namespace xdist
{
namespace
{
// Two sets let a notebook take turns between two kinds of cell, such as a sweep and a training run.
constexpr std::size_t most_sets = 2;

std::vector<environment> variables_by_slot(const launch_plan& plan, const environment& inherited)
{
    std::vector<environment> found;
    placement place;
    place.master_address = "127.0.0.1";
    for (; place.slot < plan.slots; ++place.slot)
    {
        std::erase_if(found.emplace_back(with_overrides(inherited, rank_variables(plan, place, inherited))),
                      [](const auto& entry) { return is_set_after_fork(entry.first); });
    }
    return found;
}

std::optional<std::string> first_difference(const environment& one, const environment& other)
{
    environment differing;
    std::ranges::set_symmetric_difference(one, other, std::inserter(differing, differing.end()));
    return differing.empty() ? std::nullopt : std::optional(differing.begin()->first);
}
} // namespace

bool templates_fit(int count, std::uint64_t free_memory)
{
    // A CUDA build of torch takes about this much once imported.
    constexpr std::uint64_t template_size = 512 * limits::mib;
    return static_cast<std::uint64_t>(count) * template_size <= free_memory / 2;
}

std::string template_pool::why_new(const template_set& wanted) const
{
    if (m_sets.empty())
    {
        return "nothing had shown that it was coming";
    }
    const auto& latest = m_sets.front();
    if (latest.surroundings != wanted.surroundings)
    {
        return "args=, the directory or sys.path had changed";
    }
    if (latest.by_slot.size() != wanted.by_slot.size())
    {
        return "the templates were for another number of ranks";
    }
    const auto name = first_difference(latest.by_slot.front(), wanted.by_slot.front());
    return name ? fmt::format("the variable {} had changed", *name)
                : "the templates had ended, as they do when they wait for long";
}

std::string template_pool::assign(cell_request& request, const launch_plan& plan, const namer& new_path)
{
    auto& program = request.program;
    if (!program.why_cold.empty() || plan.on_tpu)
    {
        return plan.on_tpu ? "ranks on a TPU always do" : program.why_cold;
    }
    template_set wanted{.surroundings = join(program.command, "\n") + inherited_state(),
                        .of_notebook = program.variables,
                        .by_slot = variables_by_slot(plan, program.variables),
                        .processes = {}};
    const auto found = std::ranges::find_if(m_sets,
                                            [&](const template_set& one)
                                            {
                                                return one.surroundings == wanted.surroundings &&
                                                       one.by_slot == wanted.by_slot &&
                                                       std::ranges::all_of(one.processes, &template_process::can_serve);
                                            });
    auto why = found == m_sets.end() ? why_new(wanted) : "";
    if (found != m_sets.end())
    {
        m_sets.splice(m_sets.begin(), m_sets, found);
    }
    else
    {
        m_sets.remove_if(
            [&](const template_set& one)
            {
                return one.surroundings != wanted.surroundings || one.of_notebook != wanted.of_notebook ||
                       one.by_slot == wanted.by_slot;
            });
        m_sets.resize(std::min(m_sets.size(), most_sets - 1));
        if (!templates_fit(plan.slots, available_memory()))
        {
            m_sets.clear();
            return "too little memory is free for templates";
        }
        try
        {
            for (const auto& variables : wanted.by_slot)
            {
                wanted.processes.emplace_back(m_agent_program, program.command, variables, new_path(), m_life);
            }
        }
        catch (const std::system_error& error)
        {
            return error.what();
        }
        m_sets.push_front(std::move(wanted));
    }
    for (const auto& one : m_sets.front().processes)
    {
        // A cell that imports nothing starts sooner by itself than behind an import that is under way.
        program.templates.emplace_back(
            program.imports.wanted.empty() && one.read_state().word == "importing" ? "" : one.path());
    }
    return why;
}

void template_pool::prepare(cell_request request, const launch_plan& plan, const namer& new_path)
{
    assign(request, plan, new_path);
    if (!request.program.templates.empty())
    {
        for (const auto& one : m_sets.front().processes)
        {
            send_order(one.path(), {.imports = request.program.imports, .variables = {}, .outlives_kernel = false});
        }
    }
}

bool template_pool::clear()
{
    const bool was_running = !describe().empty();
    m_sets.clear();
    return was_running;
}

std::string template_pool::describe() const
{
    std::string text;
    for (const auto& set : m_sets)
    {
        if (!std::ranges::all_of(set.processes, &template_process::can_serve))
        {
            continue;
        }
        text += fmt::format("Templates: {}\n", set.processes.size());
        std::string obstacle;
        for (const auto& one : set.processes)
        {
            const auto state = one.read_state();
            text += fmt::format("  pid {}  {}  {}\n", one.pid(), format_bytes(resident_memory(one.pid())), state.word);
            obstacle = obstacle.empty() ? state.obstacle : obstacle;
        }
        text += obstacle.empty() ? "" : fmt::format("  {}\n", obstacle);
    }
    return text;
}
} // namespace xdist
