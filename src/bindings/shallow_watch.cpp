#include <algorithm>
#include <span>
#include <vector>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
using object_list = std::vector<PyObject*>;

/// What the object refers to directly. For a dictionary that is each key and then its value.
void append_parts(PyObject* object, object_list& parts)
{
    if (PyDict_Check(object))
    {
        PyObject* key = nullptr;
        PyObject* value = nullptr;
        for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value) != 0;)
        {
            parts.insert(parts.end(), {key, value});
        }
    }
    else if (PyList_Check(object))
    {
        const std::span items(PySequence_Fast_ITEMS(object), static_cast<std::size_t>(PyList_GET_SIZE(object)));
        parts.insert(parts.end(), items.begin(), items.end());
    }
    else if (PyObject_IS_GC(object) != 0 && Py_TYPE(object)->tp_traverse != nullptr)
    {
        const auto take = [](PyObject* part, void* list)
        {
            static_cast<object_list*>(list)->push_back(part);
            return 0;
        };
        Py_TYPE(object)->tp_traverse(object, take, &parts);
    }
}

bool are_alike(PyObject* one, PyObject* other)
{
    if (one == other)
    {
        return true;
    }
    const bool is_plain = PyFloat_CheckExact(one) || PyLong_CheckExact(one) || PyUnicode_CheckExact(one);
    return is_plain && Py_TYPE(one) == Py_TYPE(other) && PyObject_RichCompareBool(one, other, Py_EQ) == 1;
}

/// Remembers what each of some objects refers to, and tells which of them have changed since. It keeps all of that
/// alive, so that no address is used again.
class shallow_watch
{
public:
    explicit shallow_watch(const py::list& objects)
    {
        object_list parts;
        for (const auto& object : objects)
        {
            parts.clear();
            append_parts(object.ptr(), parts);
            m_watched.push_back(
                {.object = py::reinterpret_borrow<py::object>(object), .first = m_parts.size(), .count = parts.size()});
            for (auto* part : parts)
            {
                m_parts.push_back(py::reinterpret_borrow<py::object>(part));
            }
        }
    }

    /// Each object that has changed, with the parts that it had.
    py::list changed() const
    {
        py::list found;
        object_list now;
        for (const auto& one : m_watched)
        {
            now.clear();
            append_parts(one.object.ptr(), now);
            const auto before = std::span(m_parts).subspan(one.first, one.count);
            if (!std::ranges::equal(before, now, are_alike, [](const py::object& part) { return part.ptr(); }))
            {
                py::list parts;
                std::ranges::for_each(before, [&](const py::object& part) { parts.append(part); });
                found.append(py::make_tuple(one.object, parts));
            }
        }
        return found;
    }

private:
    struct watched
    {
        py::object object;
        std::size_t first = 0;
        std::size_t count = 0;
    };

    std::vector<watched> m_watched;
    std::vector<py::object> m_parts;
};
} // namespace

void bind_shallow_watch(py::module_& module)
{
    py::class_<shallow_watch>(module, "ShallowWatch")
        .def(py::init<const py::list&>())
        .def("changed", &shallow_watch::changed);
}
} // namespace xdist
