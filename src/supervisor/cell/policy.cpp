#include "supervisor/cell/policy.hpp"

#include <algorithm>

#include "platform/signals.hpp"

namespace xdist
{
namespace
{
/// Peers get a moment to meet the same error. A lost connection gets longer, since the cause is not yet reported.
stop_step first_step(stop_reason reason)
{
    if (is_by_user(reason))
    {
        return {stop_action::begin};
    }
    return {stop_action::begin, reason == stop_reason::lost_peer ? 1500ms : 250ms};
}

/// One new process for each rank, which exits after the cell.
class fresh_ranks : public policy
{
public:
    int process_for(int slot, process_table& processes) const override { return processes.start_in(slot); }

    exit_meaning meaning_of_exit(const task& ended, bool was_clean) const override
    {
        if (!ended.is_active())
        {
            return exit_meaning::expected;
        }
        return was_clean ? exit_meaning::success : exit_meaning::failure;
    }

    bool waits_for(const task& /*one*/) const override { return true; }

    void release(int cell, std::vector<task>& ranks, process_table& processes, bool is_stopping,
                 time_point now) const override
    {
        const bool is_store_needed =
            !is_stopping && std::ranges::find(ranks, task::progress::working, &task::stage) != ranks.end();
        std::vector<int> leaving;
        for (auto& one : ranks)
        {
            if (one.stage != task::progress::reported || one.is_busy())
            {
                continue;
            }
            if (!one.has_spare && !(one.hosts_store && is_store_needed))
            {
                one.stage = task::progress::released;
                one.abort_collectives_at = never;
                leaving.push_back(one.process);
            }
            else if (now >= one.abort_collectives_at)
            {
                // A peer that waits for this rank in a collective must fail, as it would if the process had exited.
                one.abort_collectives_at = never;
                processes.tell({one.process}, to_rank::abort_collectives{});
            }
        }
        processes.tell(leaving, to_rank::release{.cell = cell});
    }

    stop_steps steps_to_stop(stop_reason reason) const override
    {
        using enum stop_action;
        if (is_by_user(reason))
        {
            // Even in a hurry, a rank needs a moment to write its stack.
            return {first_step(reason), {interrupt}, {terminate_if_starting}, {save_results, 3s, 50ms},
                    {terminate},        {kill, 2s},  {give_up, 2s, 2s}};
        }
        return {first_step(reason), {save_results}, {terminate}, {kill, 3s}, {give_up, 2s, 2s}};
    }

    bool keeps_processes() const override { return false; }
};

/// The same processes for cell after cell. A process that dies is reported, and never replaced.
class group final : public policy
{
public:
    int process_for(int slot, process_table& processes) const override { return processes.resident_of(slot); }

    exit_meaning meaning_of_exit(const task& ended, bool /*was_clean*/) const override
    {
        return ended.state == task::phase::failed ? exit_meaning::expected : exit_meaning::failure;
    }

    bool waits_for(const task& one) const override { return one.is_busy(); }

    stop_steps steps_to_stop(stop_reason reason) const override
    {
        using enum stop_action;
        // Even in a hurry, the ranks get a moment to come out of their collectives, which keeps the group.
        return {first_step(reason), {interrupt}, {abort_collectives, 1s}, {save_results, 5s, 1s},
                {terminate},        {kill, 2s},  {give_up, 2s, 2s}};
    }

    bool keeps_processes() const override { return true; }

    std::string describe_end_of_job(const cell_options& options, bool were_agents_lost) const override
    {
        return fmt::format("The group '{}' has ended{}. Its variables are gone.\n", options.group,
                           were_agents_lost ? "" : ", because a rank died or could not be freed");
    }
};

/// The processes of a running job, borrowed between two of its steps. This policy must never end or free them.
class inside_job final : public policy
{
public:
    int process_for(int slot, process_table& processes) const override { return processes.working_in(slot); }

    /// A failure stops no peer, since a rank that was cut short would keep half of the cell's changes.
    bool failure_stops_others() const override { return false; }

    exit_meaning meaning_of_exit(const task& /*ended*/, bool /*was_clean*/) const override
    {
        return exit_meaning::expected;
    }

    bool waits_for(const task& one) const override { return one.is_busy(); }

    stop_steps steps_to_stop(stop_reason reason) const override
    {
        return {first_step(reason), {stop_action::interrupt}, {stop_action::give_up, 10s}};
    }

    int interrupt_signal() const override { return inner_interrupt_signal; }
    bool keeps_processes() const override { return false; }
};

const inside_job inside_policy;
const fresh_ranks fresh_policy;
const group group_policy;
} // namespace

void policy::release(int /*cell*/, std::vector<task>& ranks, process_table& /*processes*/, bool /*is_stopping*/,
                     time_point /*now*/) const
{
    for (auto& one : ranks)
    {
        one.abort_collectives_at = never;
    }
}

const policy& policy_for(const cell_options& options)
{
    if (!options.into.empty())
    {
        return inside_policy;
    }
    if (options.group.empty())
    {
        return fresh_policy;
    }
    return group_policy;
}
} // namespace xdist
