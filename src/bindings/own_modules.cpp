#include <algorithm>
#include <array>

#include <fcntl.h>
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "session/module_snapshots.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
bool may_write(std::string_view event, PyObject* arguments)
{
    constexpr std::array<std::string_view, 4> others{"os.rename", "os.remove", "os.system", "subprocess.Popen"};
    if (event != "open")
    {
        return std::ranges::find(others, event) != others.end();
    }
    PyObject* flags = PyTuple_Size(arguments) == 3 ? PyTuple_GetItem(arguments, 2) : nullptr;
    return flags != nullptr && PyLong_Check(flags) && (PyLong_AsUnsignedLongMask(flags) & O_ACCMODE) != O_RDONLY;
}

bool makes_temporary_path(std::string_view event, PyObject* /*arguments*/)
{
    return event == "tempfile.mkdtemp" || event == "tempfile.mkstemp";
}

bool opens(std::string_view event, PyObject* /*arguments*/)
{
    return event == "open";
}

/// The hook is in C++, since a Python hook would run for every audit event, and `id()` raises such an event.
template <bool (*IsWanted)(std::string_view, PyObject*)>
int pass_on(const char* event, PyObject* arguments, void* listener)
{
    if (!IsWanted(event, arguments) || Py_IsInitialized() == 0)
    {
        return 0;
    }
    const auto result =
        py::reinterpret_steal<py::object>(PyObject_Call(static_cast<PyObject*>(listener), arguments, nullptr));
    return result ? 0 : -1;
}

/// Passes on what may make, write, link, move or delete a file or folder, with the event's name before its arguments.
int pass_on_file_changes(const char* event, PyObject* arguments, void* listener)
{
    const std::string_view name = event;
    const bool is_change = name == "os.rename" || name == "os.remove" || name == "shutil.rmtree" ||
                           name == "os.symlink" || name == "os.link" || name == "os.mkdir" || name == "os.rmdir" ||
                           name == "sqlite3.connect" || (name == "open" && may_write(name, arguments));
    if (!is_change || Py_IsInitialized() == 0)
    {
        return 0;
    }
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_CallFunction(static_cast<PyObject*>(listener), "sO", event, arguments));
    return result ? 0 : -1;
}

template <Py_AuditHookFunction Hook>
void watch_events(py::function listener)
{
    if (PySys_AddAuditHook(Hook, listener.release().ptr()) != 0)
    {
        throw py::error_already_set();
    }
}
} // namespace

void bind_own_modules(py::module_& module)
{
    py::class_<module_snapshots>(module, "ModuleSnapshots")
        .def(py::init<>())
        .def("take", &module_snapshots::take, unlocked());
    module.def("watch_file_changes", watch_events<pass_on_file_changes>);
    module.def("watch_opens", watch_events<pass_on<opens>>);
    module.def("watch_writes", watch_events<pass_on<may_write>>);
    module.def("watch_temporary_paths", watch_events<pass_on<makes_temporary_path>>);
}
} // namespace xdist
