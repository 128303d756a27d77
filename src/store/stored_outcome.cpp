#include "store/stored_outcome.hpp"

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
    /// Whether it is of an attempt before a restart.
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

stored_task stored_form(const task& one, bool is_earlier, const parcel_saver& save)
{
    const std::string prefix = is_earlier ? "earlier-" : "";
    stored_task stored{.is_earlier = is_earlier,
                       .status = static_cast<const task_status&>(one),
                       .pid = one.pid,
                       .error = one.own_error ? std::optional(stored_form(*one.own_error)) : std::nullopt,
                       .results = one.results ? save(prefix + results_label(one.index), *one.results) : "",
                       .saves = {}};
    for (const auto& parcel : one.saves)
    {
        stored.saves.push_back(
            save(fmt::format("{}{}{}", prefix, saves_label(one.index), stored.saves.size()), *parcel));
    }
    return stored;
}

template <class Message>
Message take_message(shared_bytes& records)
{
    const auto one = take_record(records);
    if (!one)
    {
        throw protocol_error("it is cut short");
    }
    return std::get<Message>(codec::decode<std::variant<Message>>(one->message));
}
} // namespace

std::string results_label(int task)
{
    return fmt::format("{}.results", task);
}

std::string saves_label(int task)
{
    return fmt::format("{}.saved", task);
}

stored_ending ending_of(const cell_outcome& outcome, time_point at, std::uint64_t events)
{
    return {.how = outcome.result.how,
            .report = stored_form(outcome.result.report),
            .at = at,
            .events = events,
            .tasks = outcome.tasks.size() + outcome.earlier_tasks.size()};
}

std::string to_records(const stored_ending& ending)
{
    return to_record(0, codec::encode(std::variant<stored_ending>(ending)));
}

std::string to_records(const stored_ending& ending, const cell_outcome& outcome, const parcel_saver& save)
{
    auto records = to_records(ending);
    std::uint64_t number = 0;
    for (const auto* tasks : {&outcome.tasks, &outcome.earlier_tasks})
    {
        for (const auto& one : *tasks)
        {
            const std::variant<stored_task> stored = stored_form(one, tasks == &outcome.earlier_tasks, save);
            records += to_record(++number, codec::encode(stored));
        }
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
    for (std::uint64_t count = 0; count < ending.tasks; ++count)
    {
        const auto stored = take_message<stored_task>(records);
        auto& one = (stored.is_earlier ? outcome.earlier_tasks : outcome.tasks).emplace_back();
        static_cast<task_status&>(one) = stored.status;
        one.pid = stored.pid;
        one.own_error = stored.error ? std::optional(report_of(*stored.error)) : std::nullopt;
        // What an earlier attempt left is of no use once the job has succeeded.
        if (!stored.is_earlier || ending.how != verdict::ending::ok)
        {
            load_parcels(one, stored.results, stored.saves, load, outcome);
        }
    }
    return outcome;
}

void load_parcels(task& owner, const std::string& results, const strings& saves, const parcel_loader& load,
                  cell_outcome& outcome)
{
    try
    {
        owner.results = results.empty() ? nullptr : load(results);
        for (const auto& name : saves)
        {
            owner.saves.push_back(load(name));
        }
    }
    catch (const std::runtime_error& error)
    {
        auto& result = outcome.result;
        outcome.is_whole = false;
        owner.state = task::phase::failed;
        owner.own_error = failure_report{.headline = error.what(), .details = "", .rank = owner.index, .cause = {}};
        if (result.how == verdict::ending::ok)
        {
            result = {.how = verdict::ending::failed, .report = *owner.own_error};
        }
        else
        {
            result.report.details += fmt::format("{}\n", error.what());
        }
    }
}
} // namespace xdist
