#include "reads/read_log.hpp"

#include <pybind11/stl.h>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// No event says that a library has been loaded. But nearly all Python code raises some event, and so does a fork.
int cover_at_any_event(const char* /*event*/, PyObject* /*arguments*/, void* /*nothing*/)
{
    read_log::cover_new_libraries();
    return 0;
}

std::unique_ptr<read_log> begin_read_log(std::vector<std::string> ignored)
{
    static const int failed = PySys_AddAuditHook(cover_at_any_event, nullptr);
    if (failed != 0)
    {
        throw py::error_already_set();
    }
    return std::make_unique<read_log>(std::move(ignored));
}

py::list take_read_files(read_log& log)
{
    py::list files;
    for (const auto& file : log.take())
    {
        files.append(
            py::make_tuple(py::bytes(file.path), file.size, file.changed_at_ns, file.digest, file.is_writable));
    }
    return files;
}

py::list take_written_paths(read_log& log)
{
    py::list paths;
    for (const auto& path : log.take_written())
    {
        paths.append(py::bytes(path));
    }
    return paths;
}
} // namespace

void bind_read_log(py::module_& module)
{
    py::class_<read_log>(module, "ReadLog")
        .def(py::init(&begin_read_log))
        .def("claim", &read_log::claim)
        .def("take", take_read_files)
        .def("take_written", take_written_paths)
        .def("close", &read_log::close);
    module.def("digest_of_file", digest_of_file, unlocked());
}
} // namespace xdist
