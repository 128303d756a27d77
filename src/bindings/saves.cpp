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
    py::class_<save_folder>(module, "SaveFolder")
        .def(py::init<stored_job>())
        .def("list", &save_folder::list, unlocked())
        .def("blobs_of", &save_folder::blobs_of)
        .def("load", &save_folder::load, unlocked())
        .def("load_parcel", &save_folder::load_parcel, unlocked())
        .def("store", &save_folder::store, unlocked())
        .def("note_bound", &save_folder::note_bound, unlocked())
        .def("path_of", [](const save_folder& saves, const std::string& blob) { return saves.path_of(blob).string(); })
        .def("is_being_written", &save_folder::is_being_written)
        .def("drop", &save_folder::drop, unlocked());
    py::class_<save_writer>(module, "SaveWriter")
        .def(py::init<stored_job>(), unlocked())
        .def("put", put_buffer)
        .def("commit", &save_writer::commit, unlocked())
        .def("close", &save_writer::close, unlocked());
    module.def("folder_of_run", folder_of_run, unlocked());
    module.def("make_room", make_room, unlocked());
    module.def("keep_within_budget", keep_within_budget, unlocked());
}
} // namespace xdist
