#pragma once

#include <pybind11/pybind11.h>

#include "platform/environment.hpp"

// Python keeps one, and does not convert every variable for every cell.
PYBIND11_MAKE_OPAQUE(xdist::environment)

namespace xdist
{
void bind_session(pybind11::module_& module);
void bind_shared_memory(pybind11::module_& module);
void bind_line_writer(pybind11::module_& module);
} // namespace xdist
