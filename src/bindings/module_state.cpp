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
        if (index == PyTuple_GET_SIZE(items) || item.ptr() != PyTuple_GET_ITEM(items, index))
        {
            return false;
        }
        ++index;
    }
    return index == PyTuple_GET_SIZE(items);
}

/// A number that changes whenever the dictionary does, or 0 where Python keeps none that can be trusted.
std::uint64_t version_of([[maybe_unused]] PyObject* container)
{
#if PY_VERSION_HEX < 0x030E0000
    const auto* dictionary = reinterpret_cast<PyDictObject*>(container);
    // An object's attributes can be written without going through its `__dict__`, which then keeps its version.
    if (PyDict_Check(container) && dictionary->ma_values == nullptr)
    {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
        return dictionary->ma_version_tag;
#pragma GCC diagnostic pop
    }
#endif
    return 0;
}

/// Containers, each with the contents that it is expected to have.
class watch_list
{
public:
    void add(py::object container, py::tuple contents)
    {
        m_entries.push_back({.container = std::move(container), .contents = std::move(contents), .version = 0});
    }

    void expect(std::size_t position, py::tuple contents)
    {
        auto& one = m_entries.at(position);
        one.version = 0;
        std::swap(one.contents, contents);
    }

    py::tuple expected(std::size_t position) const { return m_entries.at(position).contents; }

    /// The positions of the containers whose contents have changed. Objects are compared by identity, since `==` could
    /// run any library's code.
    std::vector<std::size_t> changed()
    {
        std::vector<std::size_t> positions;
        for (std::size_t position = 0; position < m_entries.size(); ++position)
        {
            auto* container = m_entries[position].container.ptr();
            const auto version = version_of(container);
            if (version != 0 && version == m_entries[position].version)
            {
                continue;
            }
            const auto contents = m_entries[position].contents;
            if (PyDict_Check(container) ? dictionary_holds(container, contents.ptr())
                                        : collection_holds(container, contents.ptr()))
            {
                m_entries[position].version = version;
            }
            else
            {
                positions.push_back(position);
            }
        }
        return positions;
    }

private:
    struct entry
    {
        py::object container;
        /// For a dictionary, its keys and then its values.
        py::tuple contents;
        /// The container's version when it was last found to hold `contents`.
        std::uint64_t version;
    };
    std::vector<entry> m_entries;
};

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
    py::class_<watch_list>(module, "WatchList")
        .def(py::init())
        .def("add", &watch_list::add)
        .def("expect", &watch_list::expect)
        .def("expected", &watch_list::expected)
        .def("changed", &watch_list::changed);
    module.def("bracketed", bracketed);
}
} // namespace xdist
