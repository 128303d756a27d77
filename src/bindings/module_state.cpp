#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "bindings/module_watch.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// `function`, with `before` and `after` called on its first argument. A wrapper in Python would add a frame, which
/// would show in the traceback of every failed import and misplace every warning that an import gives.
py::cpp_function bracketed(py::function function, py::function before, py::function after)
{
    return {[function = std::move(function), before = std::move(before),
             after = std::move(after)](const py::args& arguments)
            {
                before(arguments[0]);
                py::object result;
                try
                {
                    result = function(*arguments);
                }
                catch (const py::error_already_set&)
                {
                    after(arguments[0]);
                    throw;
                }
                after(arguments[0]);
                return result;
            }};
}
} // namespace

void bind_module_state(py::module_& module)
{
    py::class_<module_watch>(module, "ModuleWatch")
        .def(py::init<py::object>())
        .def("add", &module_watch::add)
        .def("remove", &module_watch::remove)
        .def("look", &module_watch::look, py::kw_only(), py::arg("is_quick"), py::arg("adopts"))
        .def("take_captured", &module_watch::take_captured)
        .def("place_of_serial", &module_watch::place_of_serial)
        .def("place_of_address", &module_watch::place_of_address)
        .def("parts_of", &module_watch::parts_of);
    module.def("referents_of", referents_of);
    module.def("bracketed", bracketed);
}
} // namespace xdist
