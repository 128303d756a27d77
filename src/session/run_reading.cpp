#include "session/run_reading.hpp"

#include <sys/stat.h>

#include "store/event_reader.hpp"
#include "view/log_writer.hpp"

namespace xdist
{
namespace
{
void for_each_event(const stored_job& run, const std::function<void(const event::any&)>& take)
{
    event_reader reader(run.folder(), event_reader::extent::so_far);
    for (std::vector<event::any> events; reader.read(events); events.clear())
    {
        std::ranges::for_each(events, take);
    }
}
} // namespace

std::vector<event::metrics> metrics_of(const stored_job& run)
{
    std::vector<event::metrics> found;
    for_each_event(run,
                   [&](const event::any& what)
                   {
                       if (const auto* one = std::get_if<event::metrics>(&what))
                       {
                           // The rows may be a small part of a large buffer.
                           found.push_back(
                               {.task = one->task, .names = one->names, .rows = shared_bytes(one->rows.str())});
                       }
                   });
    return found;
}

drawing draw_runs(const std::vector<stored_job>& runs)
{
    const bool are_several = runs.size() > 1;
    curves reported(are_several || runs.at(0).options().is_sweep());
    for (int place = 0; const auto& run : runs)
    {
        for (auto& one : metrics_of(run))
        {
            one.task = are_several ? place : one.task;
            reported.take(one);
        }
        ++place;
    }
    return draw_charts(reported, are_several ? "run" : "trial");
}

fs::path write_logs_of(const stored_job& run)
{
    ::mkdir((run.folder() / "logs").c_str(), 0700);
    std::optional<rank_logs> files;
    for_each_event(run,
                   [&](const event::any& what)
                   {
                       if (const auto* launched = std::get_if<event::launched>(&what))
                       {
                           files.emplace(run.folder() / "logs", launched->tasks).create_files();
                       }
                       if (const auto* output = std::get_if<event::output>(&what); output != nullptr && files)
                       {
                           files->append(output->task, output->stream, output->bytes.view());
                       }
                   });
    return run.shown_folder() / "logs";
}

std::vector<task_outcome> tasks_of(const stored_job& run)
{
    if (run.has_outcome())
    {
        return read_outcome(run.outcome(), [](const std::string& /*name*/) { return nullptr; }).tasks;
    }
    std::map<int, task_status> latest;
    for_each_event(run,
                   [&](const event::any& what)
                   {
                       if (const auto* changed = std::get_if<event::task_changed>(&what))
                       {
                           latest[changed->status.index] = changed->status;
                       }
                   });
    std::vector<task_outcome> tasks;
    const bool is_lost = !run.is_running();
    for (auto& [index, status] : latest)
    {
        if (is_lost && status.is_active())
        {
            status.state = task_status::phase::stopped;
            status.ended_at = std::max(run.last_seen_at(), status.started_at);
        }
        tasks.emplace_back(status);
    }
    return tasks;
}
} // namespace xdist
