// The write method under sys.stdout and sys.stderr.
//
// print() hands over a line in pieces. Written one by one they are slow, and other processes' lines get between them;
// buffered, they are late, and lost in a crash. So a piece is held only until the interpreter's next bytecode, which is
// the one after print() returns. The GIL guards this state, and is kept while writing so that threads cannot mix their
// pieces: whoever reads these pipes never needs the GIL.
#include <array>
#include <cerrno>
#include <thread>

#include <pthread.h>
#include <unistd.h>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
struct writer_state
{
    std::array<std::string, 3> held;
    bool flush_is_due = false;
    std::thread::id main_thread;
};

writer_state& state()
{
    static writer_state shared;
    return shared;
}

/// On failure, returns false with a Python error set.
bool write_held(std::size_t fd)
{
    auto& held = state().held.at(fd);
    while (!held.empty())
    {
        const auto count = ::write(static_cast<int>(fd), held.data(), held.size());
        if (count >= 0)
        {
            held.erase(0, static_cast<std::size_t>(count));
        }
        else if (errno != EINTR)
        {
            PyErr_SetFromErrno(PyExc_OSError);
            held.clear();
            return false;
        }
    }
    return true;
}

int write_all_held(void* /*unused*/)
{
    state().flush_is_due = false;
    for (const std::size_t fd : {1U, 2U})
    {
        // An error raised here would seem to come from an unrelated line. The next write reports the error.
        if (!write_held(fd))
        {
            PyErr_Clear();
        }
    }
    return 0;
}

bool can_hold()
{
    auto& shared = state();
    // Only the main thread runs pending calls.
    if (std::this_thread::get_id() != shared.main_thread)
    {
        return false;
    }
    shared.flush_is_due = shared.flush_is_due || Py_AddPendingCall(write_all_held, nullptr) == 0;
    return shared.flush_is_due;
}

/// On failure, returns false with a Python error set.
bool take(std::size_t fd, std::string_view bytes)
{
    constexpr std::size_t most_held = 4096;
    auto& held = state().held.at(fd);
    held.append(bytes);
    if (!held.empty() && (held.back() == '\n' || held.size() > most_held || !can_hold()) && !write_held(fd))
    {
        return false;
    }
    if (held.capacity() > 16 * most_held)
    {
        held.shrink_to_fit();
    }
    return true;
}

template <std::size_t Descriptor>
PyObject* write_bytes(PyObject* /*file*/, PyObject* data)
{
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) != 0)
    {
        return nullptr;
    }
    const auto size = view.len;
    const bool taken = take(Descriptor, {static_cast<const char*>(view.buf), static_cast<std::size_t>(size)});
    PyBuffer_Release(&view);
    return taken ? PyLong_FromSsize_t(size) : nullptr;
}

/// ASCII needs no encoder. Anything else goes to the stream's own method.
template <std::size_t Descriptor>
PyObject* write_text(PyObject* stream, PyObject* text)
{
    if (PyUnicode_Check(text) == 0 || PyUnicode_IS_ASCII(text) == 0)
    {
        return PyObject_CallMethod(reinterpret_cast<PyObject*>(Py_TYPE(stream)), "write", "OO", stream, text);
    }
    const auto length = PyUnicode_GET_LENGTH(text);
    const std::string_view bytes(static_cast<const char*>(PyUnicode_DATA(text)), static_cast<std::size_t>(length));
    return take(Descriptor, bytes) ? PyLong_FromSsize_t(length) : nullptr;
}

/// A plain C method of `file`: pybind11's dispatch would double the cost of a print.
template <PyCFunction WriteOutput, PyCFunction WriteErrors>
py::object make_writer(const py::object& file)
{
    static PyMethodDef output{.ml_name = "write", .ml_meth = WriteOutput, .ml_flags = METH_O, .ml_doc = nullptr};
    static PyMethodDef errors{.ml_name = "write", .ml_meth = WriteErrors, .ml_flags = METH_O, .ml_doc = nullptr};
    const auto fd = file.attr("fileno")().cast<int>();
    if (fd != STDOUT_FILENO && fd != STDERR_FILENO)
    {
        throw py::value_error("only descriptors 1 and 2 have a line writer");
    }
    state().main_thread = std::this_thread::get_id();
    return py::reinterpret_steal<py::object>(PyCFunction_New(fd == STDOUT_FILENO ? &output : &errors, file.ptr()));
}
} // namespace

void bind_line_writer(py::module_& module)
{
    pthread_atfork(nullptr, nullptr,
                   [] { state() = {.held = {}, .flush_is_due = false, .main_thread = std::this_thread::get_id()}; });
    module.def("line_writer", make_writer<write_bytes<STDOUT_FILENO>, write_bytes<STDERR_FILENO>>);
    module.def("ascii_writer", make_writer<write_text<STDOUT_FILENO>, write_text<STDERR_FILENO>>);
}
} // namespace xdist
