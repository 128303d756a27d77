#include <pybind11/stl.h>

#include "background/listing.hpp"
#include "bindings/bindings.hpp"
#include "job/preparation.hpp"
#include "messages/codec.hpp"
#include "options/read_only_store.hpp"
#include "session/job_watch.hpp"
#include "session/run_reading.hpp"
#include "store/budget.hpp"
#include "store/run_recorder.hpp"
#include "text/printable.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
bool is_running(const stored_job& job)
{
    return status_of(job).state == job_status::phase::running;
}

strings notices_of_shared_gpus(const cell_options& options, const environment& variables)
{
    const auto gpus_of_jobs = gpus_of_running_jobs(variables, options.store);
    return gpus_of_jobs.empty() ? strings() : describe_shared_gpus(plan_here(options, variables), gpus_of_jobs);
}

strings as_texts(strings words)
{
    std::ranges::transform(words, words.begin(), valid_utf8);
    return words;
}

template <class Reader>
auto without_gil(const Reader& read)
{
    const py::gil_scoped_release released;
    return read();
}

/// Nothing for a run that has not ended, or whose ending is damaged.
std::optional<stored_ending> ending_in(const stored_job& job)
{
    std::optional<stored_ending> ending;
    ignoring_errors(
        [&]
        {
            auto records = job.outcome();
            ending = read_ending(records);
        });
    return ending;
}

std::string time_taken(const stored_job& job)
{
    const auto ending = ending_in(job);
    return format_seconds(
        std::max(0.0, seconds_between(job.facts().started_at, ending ? ending->at : job.last_seen_at())));
}
} // namespace

void bind_jobs(py::module_& module)
{
    py::class_<stored_job>(module, "Job")
        .def_property_readonly("name", &stored_job::name)
        .def("options", &stored_job::options)
        .def("notes", [](const stored_job& job) { return job.facts().notes; })
        .def("started", [](const stored_job& job) { return format_time(job.facts().started_at); })
        .def("is_running", is_running, unlocked())
        .def("ask_to_stop", ask_to_stop, unlocked())
        .def(
            "describe_end", [](const stored_job& job) { return printable(describe_end(job)); }, unlocked())
        .def_property_readonly("folder", [](const stored_job& job) { return as_path(job.shown_folder()); })
        .def("started_at",
             [](const stored_job& job) { return codec::json_of(job.facts().started_at).get<double>() / 1e9; })
        .def("is_background", &stored_job::is_background)
        .def("is_read_only", [](const stored_job& job) { return is_read_only_store(job.shown_folder().parent_path()); })
        .def("size", size_on_disk, unlocked())
        .def("duration", time_taken, unlocked())
        .def("error",
             [](const stored_job& job) { return printable(ending_in(job).value_or(stored_ending()).report.headline); })
        .def("was_deleted", &stored_job::was_deleted)
        .def("state", state_of, unlocked())
        .def("words_in", [](const stored_job& job, const std::string& list) { return as_texts(job.words_in(list)); })
        .def("add_word", &stored_job::add_word)
        .def("metrics", [](const stored_job& job) { return as_batches(without_gil([&] { return metrics_of(job); })); })
        .def("tasks", tasks_of, unlocked())
        .def("write_logs",
             [](const stored_job& job) { return as_path(without_gil([&] { return write_logs_of(job); })); })
        .def("save_ending", [](const stored_job& job, const cell_outcome& outcome) { save_ending(job, outcome, 0); })
        .def("mark_collected", &stored_job::mark_collected);
    py::class_<job_store>(module, "JobStore")
        .def(py::init<const environment&, const std::string&>())
        .def_property_readonly("folder", [](const job_store& store) { return as_path(store.folder()); })
        .def("free_space", [](const job_store& store) { return store.space().available; })
        .def_property("limit", &job_store::limit, &job_store::set_limit)
        .def("budget", budget_of)
        .def("names", [](const job_store& store) { return as_texts(store.names()); })
        .def("job_names", [](const job_store& store) { return as_texts(store.job_names()); })
        .def("find", &job_store::find)
        .def("open", &job_store::open)
        .def("check_is_free", check_name_is_free, unlocked())
        .def("forget", forget_job, unlocked())
        .def("describe", [](const job_store& store) { return printable(describe_jobs(store)); }, unlocked());
    py::class_<job_watch>(module, "JobWatch")
        .def(py::init<const stored_job&>())
        .def("refresh", [](job_watch& watch) { return as_list({without_gil([&] { return watch.refresh(); })}); })
        .def("has_begun", &job_watch::has_begun)
        .def("has_ended", &job_watch::has_ended);
    py::class_<job_transcript>(module, "JobTranscript")
        .def(py::init<const stored_job&, bool>())
        .def("next", [](job_transcript& transcript) { return as_list(transcript.next()); })
        .def("has_ended", &job_transcript::has_ended)
        .def("is_at_rest", &job_transcript::is_at_rest)
        .def("has_met_damage", [](const job_transcript& transcript) { return transcript.follower().has_met_damage(); })
        .def("error",
             [](const job_transcript& transcript)
             {
                 const auto error = transcript.follower().error();
                 return printable(error.details + error.headline);
             });
    module.def("draw_runs",
               [](const std::vector<stored_job>& runs)
               {
                   const auto charts = without_gil([&] { return draw_runs(runs); });
                   return std::pair(as_texts(charts.plain), valid_utf8(charts.html));
               });
    module.def("colour_of_line", colour_of_trial);
    module.def("notices_of_shared_gpus", notices_of_shared_gpus);
}
} // namespace xdist
