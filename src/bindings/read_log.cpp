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

/// The logs' callbacks. It is never destroyed, since Python may have ended by then.
py::dict& followers()
{
    static auto* const by_log = new py::dict;
    return *by_log;
}

int call_followers(void* /*nothing*/)
{
    try
    {
        for (const auto follower : py::list(followers().attr("values")()))
        {
            follower();
        }
    }
    catch (py::error_already_set& error)
    {
        error.restore();
        return -1;
    }
    return 0;
}

void follow_rewrites(read_log& log, std::string folder, const py::function& then)
{
    followers()[py::cast(&log)] = then;
    // Another Python thread may be in the middle of a file at a resume point. A library's own works for its caller.
    const auto works_for_cell = [cell = std::this_thread::get_id()]
    { return std::this_thread::get_id() == cell || PyGILState_GetThisThreadState() == nullptr; };
    log.rewrites.begin(std::move(folder), works_for_cell, [] { Py_AddPendingCall(call_followers, nullptr); });
}

py::list take_rewrites(read_log& log)
{
    py::list files;
    for (const auto& file : log.rewrites.take())
    {
        const auto contents = file.contents ? py::object(py::bytes(*file.contents)) : py::none();
        files.append(py::make_tuple(py::bytes(file.path), file.existed, contents, file.changed_at_ns));
    }
    return files;
}

void close_read_log(read_log& log)
{
    log.close();
    followers().attr("pop")(py::cast(&log), py::none());
}
} // namespace

void bind_read_log(py::module_& module)
{
    py::class_<read_log>(module, "ReadLog")
        .def(py::init(&begin_read_log))
        .def("claim", &read_log::claim)
        .def("take", take_read_files)
        .def("take_written", take_written_paths)
        .def("follow_rewrites", follow_rewrites)
        .def("take_rewrites", take_rewrites)
        .def("close", close_read_log);
    module.def("digest_of_file", digest_of_file, unlocked());
}
} // namespace xdist
