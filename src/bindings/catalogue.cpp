#include <pybind11/stl.h>

#include <random>

#include "bindings/bindings.hpp"
#include "catalogue/catalogue.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// One run's entries, converted once for many questions.
struct run_catalogue
{
    entries all;
};

entry new_entry(entry::kind what)
{
    std::random_device source;
    entry made;
    made.id = fmt::format("{:08x}{:08x}{:08x}", source(), source(), source());
    made.what = what;
    made.at = clock::now();
    return made;
}

void bind_entry(py::module_& module)
{
    py::enum_<entry::kind>(module, "Kind")
        .value("RESULTS", entry::kind::results)
        .value("CUT_SHORT", entry::kind::cut_short)
        .value("UNPULLED", entry::kind::unpulled)
        .value("RELEASED", entry::kind::released)
        .value("AUTOSAVE", entry::kind::autosave)
        .value("REPLACED", entry::kind::replaced)
        .value("BATCHES", entry::kind::batches)
        .value("PROFILE", entry::kind::profile)
        .value("RESUME_POINT", entry::kind::resume_point)
        .value("FINISHED", entry::kind::finished);
    py::enum_<entry::place>(module, "Place")
        .value("MEMORY", entry::place::memory)
        .value("BLOBS", entry::place::blobs)
        .value("ONE_BLOB", entry::place::one_blob)
        .value("OWN_FILE", entry::place::own_file)
        .value("ELSEWHERE", entry::place::elsewhere);
    py::class_<entry>(module, "Entry")
        .def(py::init(&new_entry))
        .def_static("from_text", entry_in)
        .def("text", [](const entry& described) { return text_of(described); })
        .def_readonly("id", &entry::id)
        .def_readwrite("kind", &entry::what)
        .def_readwrite("place", &entry::where)
        .def_readwrite("index", &entry::index)
        .def_readwrite("attempt", &entry::attempt)
        .def_readwrite("task", &entry::task)
        .def_readwrite("member", &entry::member)
        .def_readwrite("is_of_trial", &entry::is_of_trial)
        .def_readwrite("ranks", &entry::ranks)
        .def_readwrite("round", &entry::round)
        .def_readwrite("step", &entry::step)
        .def_readwrite("milliseconds", &entry::milliseconds)
        .def_readwrite("names", &entry::names)
        .def_readwrite("asked", &entry::asked)
        .def_readwrite("gathered", &entry::gathered)
        .def_readwrite("trained", &entry::trained)
        .def_readwrite("small_names", &entry::small_names)
        .def_readwrite("changed", &entry::changed)
        .def_readwrite("digests", &entry::digests)
        .def_readwrite("remarks", &entry::remarks)
        .def_readwrite("is_sharded", &entry::is_sharded)
        .def_readwrite("unsharded", &entry::unsharded)
        .def_readwrite("is_mid_step", &entry::is_mid_step)
        .def_readwrite("first_weights", &entry::first_weights)
        .def_readwrite("weights", &entry::weights)
        .def_readwrite("position", &entry::position)
        .def_readwrite("needs", &entry::needs)
        .def_readwrite("bound", &entry::bound)
        .def_readonly("file", &entry::file)
        .def_readonly("damage", &entry::damage)
        .def_readonly("is_outdated", &entry::is_outdated);
}
} // namespace

void bind_catalogue(py::module_& module)
{
    bind_entry(module);
    py::class_<choice>(module, "Choice")
        .def_readonly("main", &choice::main)
        .def_readonly("peers", &choice::peers)
        .def_readonly("is_whole", &choice::is_whole)
        .def_readonly("other_parts", &choice::other_parts);
    py::class_<run_catalogue>(module, "Catalogue")
        .def(py::init([](entries run) { return run_catalogue{without_duplicates(std::move(run))}; }))
        .def("entries", [](const run_catalogue& run) { return run.all; })
        .def("best_for", [](const run_catalogue& run, const std::string& name) { return best_for(run.all, name); });
    module.def("to_keep", to_keep);
}
} // namespace xdist
