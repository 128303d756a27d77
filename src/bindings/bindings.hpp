#pragma once

#include <pybind11/pybind11.h>

#include "events/events.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "view/cell_output.hpp"

// An opaque `environment` lets Python keep one object, and not convert every variable for every cell.
PYBIND11_MAKE_OPAQUE(xdist::environment)

namespace xdist
{
using unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;

pybind11::list as_list(const std::vector<cell_output>& batch);

void bind_jobs(pybind11::module_& module);
void bind_module_state(pybind11::module_& module);
/// Calls `use` on the bytes of a contiguous buffer, without the GIL.
template <class Use>
auto with_bytes(const pybind11::buffer& source, const Use& use)
{
    Py_buffer view;
    if (PyObject_GetBuffer(source.ptr(), &view, PyBUF_ANY_CONTIGUOUS) != 0)
    {
        throw pybind11::error_already_set();
    }
    const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
    const pybind11::gil_scoped_release other_threads_go_on;
    return use(std::string_view(static_cast<const char*>(view.buf), static_cast<std::size_t>(view.len)));
}

pybind11::list as_batches(const std::vector<event::metrics>& reported);
pybind11::object as_path(const fs::path& path);

void bind_catalogue(pybind11::module_& module);
void bind_object_graph(pybind11::module_& module);
void bind_saves(pybind11::module_& module);
void bind_outcome(pybind11::module_& module);
void bind_session(pybind11::module_& module);
void bind_shared_memory(pybind11::module_& module);
void bind_own_modules(pybind11::module_& module);
void bind_read_log(pybind11::module_& module);
void bind_line_writer(pybind11::module_& module);
void bind_splitting(pybind11::module_& module);
void bind_shallow_watch(pybind11::module_& module);
void bind_code_paths(pybind11::module_& module);
void bind_twister(pybind11::module_& module);
void bind_set_table(pybind11::module_& module);
} // namespace xdist
