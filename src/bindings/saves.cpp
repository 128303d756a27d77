#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "platform/network.hpp"
#include "store/budget.hpp"
#include "store/saves.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
stored_save new_save()
{
    stored_save save;
    save.at = clock::now();
    save.host = host_name();
    return save;
}

std::string put_buffer(save_writer& writer, const py::buffer& source, const std::function<void()>& still_working)
{
    return with_bytes(source, [&](std::string_view bytes) { return writer.put(bytes, still_working); });
}

stored_job folder_of_run(const job_store& store, const std::string& name, const std::string& id,
                         const std::string& notes)
{
    return store.folder_of_run(
        name, id,
        {.host = host_name(), .started_at = clock::now(), .options = {}, .items = {}, .gpus = {}, .notes = notes});
}
} // namespace

void bind_saves(py::module_& module)
{
    py::class_<stored_save>(module, "Save")
        .def(py::init(&new_save))
        .def_readwrite("reason", &stored_save::reason)
        .def_readwrite("attempt", &stored_save::attempt)
        .def_readwrite("task", &stored_save::task)
        .def_readwrite("member", &stored_save::member)
        .def_readwrite("ranks", &stored_save::ranks)
        .def_readwrite("round", &stored_save::round)
        .def_readwrite("step", &stored_save::step)
        .def_property(
            "seconds", [](const stored_save& save) { return static_cast<double>(save.milliseconds) / 1000; },
            [](stored_save& save, double seconds) { save.milliseconds = std::llround(1000 * seconds); })
        .def_readwrite("is_asked", &stored_save::is_asked)
        .def_readwrite("is_sharded", &stored_save::is_sharded)
        .def_readwrite("is_mid_step", &stored_save::is_mid_step)
        .def_readwrite("names", &stored_save::names)
        .def_readwrite("index", &stored_save::index)
        .def_readwrite("host", &stored_save::host)
        .def_readonly("file", &stored_save::file)
        .def_readonly("damage", &stored_save::damage);
    py::class_<save_folder>(module, "SaveFolder")
        .def(py::init<stored_job>())
        .def("list", &save_folder::list, unlocked())
        .def("blobs_of", &save_folder::blobs_of)
        .def("load", &save_folder::load, unlocked())
        .def("path_of", [](const save_folder& saves, const std::string& blob) { return saves.path_of(blob).string(); })
        .def("is_being_written", &save_folder::is_being_written)
        .def("drop", &save_folder::drop, unlocked());
    py::class_<save_writer>(module, "SaveWriter")
        .def(py::init<stored_job>(), unlocked())
        .def("put", put_buffer)
        .def("commit", &save_writer::commit, unlocked())
        .def("close", &save_writer::close, unlocked());
    module.def("folder_of_run", folder_of_run, unlocked());
    module.def("keep_within_budget", keep_within_budget, unlocked());
}
} // namespace xdist
