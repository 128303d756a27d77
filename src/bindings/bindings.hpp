#pragma once

#include <pybind11/pybind11.h>

#include "platform/environment.hpp"
#include "view/cell_output.hpp"

// An opaque `environment` lets Python keep one object, and not convert every variable for every cell.
PYBIND11_MAKE_OPAQUE(xdist::environment)

namespace xdist
{
using unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;

pybind11::list as_list(const std::vector<cell_output>& batch);

void bind_jobs(pybind11::module_& module);
void bind_module_state(pybind11::module_& module);
void bind_outcome(pybind11::module_& module);
void bind_session(pybind11::module_& module);
void bind_shared_memory(pybind11::module_& module);
void bind_own_modules(pybind11::module_& module);
void bind_line_writer(pybind11::module_& module);
} // namespace xdist
