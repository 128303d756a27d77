#include <pybind11/stl.h>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
bool dictionary_holds(PyObject* dictionary, PyObject* keys_then_values)
{
    const auto size = PyDict_GET_SIZE(dictionary);
    if (2 * size != PyTuple_GET_SIZE(keys_then_values))
    {
        return false;
    }
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0, index = 0; PyDict_Next(dictionary, &position, &key, &value) != 0; ++index)
    {
        if (key != PyTuple_GET_ITEM(keys_then_values, index) ||
            value != PyTuple_GET_ITEM(keys_then_values, size + index))
        {
            return false;
        }
    }
    return true;
}

bool collection_holds(py::handle collection, PyObject* items)
{
    Py_ssize_t index = 0;
    for (const auto item : collection)
    {
        if (index == PyTuple_GET_SIZE(items) || item.ptr() != PyTuple_GET_ITEM(items, index++))
        {
            return false;
        }
    }
    return index == PyTuple_GET_SIZE(items);
}

/// The positions of the containers that no longer hold exactly their `contents`. Objects are compared by identity,
/// since `==` could run any library's code.
std::vector<std::size_t> changed_among(const py::list& containers, const py::list& contents)
{
    std::vector<std::size_t> changed;
    for (std::size_t index = 0; index < containers.size(); ++index)
    {
        const py::object container = containers[index];
        const py::tuple earlier = contents[index];
        if (!(PyDict_Check(container.ptr()) ? dictionary_holds(container.ptr(), earlier.ptr())
                                            : collection_holds(container, earlier.ptr())))
        {
            changed.push_back(index);
        }
    }
    return changed;
}

/// `function`, with `before` and `after` called on its first argument. A wrapper in Python would add a frame, which
/// would show in the traceback of every failed import and misplace every warning that an import gives.
py::cpp_function bracketed(const py::function& function, const py::function& before, const py::function& after)
{
    return {[function, before, after](const py::args& arguments)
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
    module.def("changed_among", changed_among);
    module.def("bracketed", bracketed);
}
} // namespace xdist
