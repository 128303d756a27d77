#include "store/stored_outcome.hpp"

#include <ranges>

#include "limits.hpp"
#include "store/record.hpp"

namespace xdist
{
NLOHMANN_JSON_SERIALIZE_ENUM(verdict::ending, {{verdict::ending::ok, "ok"},
                                               {verdict::ending::failed, "failed"},
                                               {verdict::ending::interrupted, "interrupted"}})

namespace
{
struct stored_task
{
    /// Whether the task is of an attempt before a restart.
    bool is_earlier = false;
    task_status status;
    int pid = 0;
    std::optional<stored_report> error;
    std::string results;
    strings saves;
    XDIST_MESSAGE("task", is_earlier, status, pid, error, results, saves)
};

stored_report stored_form(const failure_report& report)
{
    return {.headline = report.headline,
            // A report on very many ranks must not make its record unreadable.
            .details = shorten(report.details, 4 * limits::mib),
            .rank = report.rank,
            .exit_code = report.cause.exit_code,
            .signal = report.cause.signal,
            .traceback = shorten(report.cause.traceback, 4 * limits::mib)};
}

failure_report report_of(const stored_report& stored)
{
    failure_report report{.headline = stored.headline, .details = stored.details, .rank = stored.rank, .cause = {}};
    report.cause.exit_code = stored.exit_code;
    report.cause.signal = stored.signal;
    report.cause.traceback = stored.traceback;
    return report;
}

/// One record for each task of the last attempt, and one for each task that an earlier attempt left parcels of.
std::vector<stored_task> stored_form(const cell_outcome& outcome, const parcel_saver& save)
{
    std::map<std::pair<bool, int>, stored_task> by_task;
    for (const auto& one : outcome.tasks)
    {
        auto& stored = by_task[{false, one.index}];
        stored.status = static_cast<const task_status&>(one);
        stored.pid = one.pid;
        stored.error = one.own_error ? std::optional(stored_form(*one.own_error)) : std::nullopt;
    }
    auto parcels = outcome.results.all();
    std::ranges::stable_sort(parcels, {}, &parcel::member);
    for (const auto& one : parcels)
    {
        const bool is_earlier = one.attempt < outcome.last_attempt;
        auto& stored = by_task[{is_earlier, one.task}];
        if (is_earlier)
        {
            stored.is_earlier = true;
            stored.status.index = one.task;
            stored.status.state = task::phase::stopped;
            stored.status.ended_at = (stored.status.started_at = clock::now()) + duration_of(one.seconds);
        }
        (one.is_save ? stored.saves.emplace_back() : stored.results) = save(one);
    }
    const auto in_order = std::views::values(by_task);
    return {in_order.begin(), in_order.end()};
}

void fail_for_damage(task_outcome& owner, const std::string& problem, cell_outcome& outcome)
{
    outcome.is_whole = false;
    owner.state = task::phase::failed;
    owner.own_error = failure_report{.headline = problem, .details = "", .rank = owner.index, .cause = {}};
    if (outcome.result.how == verdict::ending::ok)
    {
        outcome.result = {.how = verdict::ending::failed, .report = *owner.own_error};
    }
    else
    {
        outcome.result.report.details += problem + '\n';
    }
}

} // namespace

stored_ending ending_of(const cell_outcome& outcome, time_point at, std::uint64_t events)
{
    return {.how = outcome.result.how,
            .report = stored_form(outcome.result.report),
            .at = at,
            .events = events,
            .tasks = 0};
}

std::string to_records(const stored_ending& ending)
{
    return to_record(0, codec::encode(std::variant<stored_ending>(ending)));
}

std::string to_records(stored_ending ending, const cell_outcome& outcome, const parcel_saver& save)
{
    const auto tasks = stored_form(outcome, save);
    ending.tasks = tasks.size();
    auto records = to_records(ending);
    for (std::uint64_t number = 0; const auto& one : tasks)
    {
        records += to_record(++number, codec::encode(std::variant<stored_task>(one)));
    }
    return records;
}

stored_ending read_ending(shared_bytes& records)
{
    return take_message<stored_ending>(records);
}

cell_outcome read_outcome(shared_bytes records, const parcel_loader& load)
{
    const auto ending = read_ending(records);
    cell_outcome outcome;
    outcome.result = {.how = ending.how, .report = report_of(ending.report)};
    outcome.last_attempt = 1;
    for (std::uint64_t count = 0; count < ending.tasks; ++count)
    {
        const auto stored = take_message<stored_task>(records);
        task_outcome one(stored.status);
        one.pid = stored.pid;
        one.own_error = stored.error ? std::optional(report_of(*stored.error)) : std::nullopt;
        // What an earlier attempt left is of no use once the job has succeeded.
        if (!stored.is_earlier || ending.how != verdict::ending::ok)
        {
            load_parcels(one, stored.is_earlier ? 0 : 1, stored.results, stored.saves, load, outcome);
        }
        if (!stored.is_earlier)
        {
            outcome.tasks.push_back(std::move(one));
        }
    }
    return outcome;
}

void load_parcels(task_outcome& owner, int attempt, const std::string& results, const strings& saves,
                  const parcel_loader& load, cell_outcome& outcome)
{
    const auto load_one = [&](const std::string& name, bool is_save)
    {
        try
        {
            outcome.results.add({.is_save = is_save,
                                 .attempt = attempt,
                                 .task = owner.index,
                                 .member = 0,
                                 .seconds = owner.seconds(clock::now()),
                                 .data = load(name)});
        }
        catch (const std::runtime_error& error)
        {
            fail_for_damage(owner, error.what(), outcome);
        }
    };
    if (!results.empty())
    {
        load_one(results, false);
    }
    for (const auto& name : saves)
    {
        load_one(name, true);
    }
}
} // namespace xdist
