#include "background/listing.hpp"

#include <algorithm>

#include "background/client.hpp"
#include "errors.hpp"
#include "platform/network.hpp"
#include "store/saves.hpp"
#include "text/printable.hpp"

namespace xdist
{
namespace
{
struct job_row
{
    std::string state;
    std::string started;
    std::string ran_for;
    std::string note;
};

std::string describe_results(const stored_job& job, const job_status& status)
{
    if (status.state == job_status::phase::held)
    {
        return fmt::format("its results are only in memory ({})", status.disk_problem);
    }
    auto left = save_folder(job).list();
    std::erase_if(left, [](const entry& saved) { return saved.names.empty() && saved.damage.empty(); });
    if (left.empty())
    {
        return "";
    }
    if (worth_of(left) == worth::bound)
    {
        return "results collected";
    }
    const auto is_waiting = [](const entry& saved)
    { return saved.what == entry::kind::results && saved.bound.empty(); };
    return std::ranges::any_of(left, is_waiting) ? "results wait for attach" : "saves wait for recover";
}

job_row row_of(const stored_job& job)
{
    const auto facts = job.facts();
    auto status = status_of(job);
    job_row row{.state = "running", .started = format_time(facts.started_at), .ran_for = "", .note = ""};
    auto until = clock::now();
    strings notes{describe_results(job, status)};
    if (status.state == job_status::phase::running)
    {
        notes = {facts.host == host_name() ? "" : "on " + facts.host,
                 status.disk_problem.empty() ? "" : fmt::format("cannot write its files ({})", status.disk_problem)};
    }
    else if (status.state == job_status::phase::lost)
    {
        row.state = "lost";
        until = job.last_seen_at();
    }
    else
    {
        constexpr std::array states{"done", "failed", "stopped"};
        const auto ending = read_ending(status.outcome);
        row.state = states.at(static_cast<std::size_t>(ending.how));
        until = ending.at;
        notes.push_back(ending.how == verdict::ending::failed
                            ? shorten(split(printable(ending.report.headline), '\n').front(), 100)
                            : "");
    }
    std::erase(notes, "");
    row.ran_for = format_seconds(std::max(seconds_between(facts.started_at, until), 0.0));
    row.note = join(notes, "; ");
    return row;
}

job_row row_or_problem(const stored_job& job)
{
    try
    {
        return row_of(job);
    }
    catch (const protocol_error& error)
    {
        return {
            .state = "unreadable", .started = "", .ran_for = "", .note = job.describe_damage("outcome", error.what())};
    }
    catch (const std::runtime_error& error)
    {
        return {.state = "unreadable", .started = "", .ran_for = "", .note = error.what()};
    }
}

int width_of(std::string_view text)
{
    return static_cast<int>(std::ranges::count_if(printable(text), std::not_fn(is_continuation)));
}
} // namespace

std::string describe_jobs(const job_store& store)
{
    std::vector<std::pair<std::string, job_row>> rows{{"NAME", {"STATE", "STARTED", "RAN FOR", ""}}};
    int longest = width_of(rows[0].first);
    for (const auto& name : store.job_names())
    {
        try
        {
            rows.emplace_back(name, row_or_problem(store.open(name)));
        }
        catch (const std::runtime_error& error)
        {
            rows.push_back({name, {.state = "unreadable", .started = "", .ran_for = "", .note = error.what()}});
        }
        longest = std::max(longest, width_of(name));
    }
    std::string table;
    for (const auto& [name, row] : rows)
    {
        const auto line = fmt::format("{}{:{}}{:<12}{:<18}{:<13}{}", name, "", longest - width_of(name) + 2, row.state,
                                      row.started, row.ran_for, row.note);
        table += fmt::format("{}\n", trim(line));
    }
    return rows.size() == 1 ? fmt::format("No background jobs in {}.\n", store.folder().string()) : table;
}

std::string state_of(const stored_job& job)
{
    return row_or_problem(job).state;
}

std::string describe_end(const stored_job& job)
{
    const auto row = row_or_problem(job);
    return fmt::format("The job '{}' {}{}{}{}.", job.name(),
                       row.state == "failed" || row.state == "stopped" ? "has " : "is ", row.state,
                       row.note.empty() ? "" : ": ", row.note);
}

std::map<std::string, strings> gpus_of_running_jobs(const environment& variables, const std::string& folder)
{
    std::map<std::string, strings> gpus;
    const auto add = [&](const stored_job& job)
    {
        const auto facts = job.is_running() ? job.facts() : job_facts();
        if (facts.host == host_name() && !facts.gpus.empty())
        {
            gpus[job.name()] = facts.gpus;
        }
    };
    ignoring_errors(
        [&]
        {
            const job_store store(variables, folder);
            for (const auto& name : store.job_names())
            {
                ignoring_errors([&] { add(store.open(name)); });
            }
        });
    return gpus;
}

strings describe_shared_gpus(const launch_plan& plan, const std::map<std::string, strings>& gpus_of_jobs)
{
    const auto own = plan.gpus_in_use();
    strings notices;
    for (const auto& [name, theirs] : gpus_of_jobs)
    {
        strings shared;
        for (std::size_t slot = 0; slot < own.size(); ++slot)
        {
            if (std::ranges::find(theirs, own[slot]) != theirs.end())
            {
                shared.push_back(plan.gpus[slot].selector);
            }
        }
        if (!shared.empty())
        {
            notices.push_back(fmt::format("this cell shares {}{} with the background job '{}', so either may run out "
                                          "of memory; gpus= picks others",
                                          shared.size() == 1 ? "GPU " : "GPUs ", join(shared, ", "), name));
        }
    }
    return notices;
}
} // namespace xdist
