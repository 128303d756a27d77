#include "bindings/object_parts.hpp"

#include <structmember.h>

#include <algorithm>
#include <string_view>

namespace py = pybind11;

namespace xdist
{
namespace
{
/// Every class from a `class` statement has the same function for the garbage collector, which Python does not export.
bool is_written_in_python(const PyTypeObject* type)
{
    static const auto of_statements = []
    {
        const auto made = py::handle(reinterpret_cast<PyObject*>(&PyType_Type))("Any", py::tuple(), py::dict());
        return reinterpret_cast<PyTypeObject*>(made.ptr())->tp_traverse;
    }();
    return type->tp_traverse == of_statements;
}

void list_entries(PyObject* dictionary, part_kind kind, std::vector<object_part>& parts)
{
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dictionary, &position, &key, &value) != 0;)
    {
        parts.push_back({kind, key, value});
    }
}

void list_field(PyObject* name, PyObject* value, std::vector<object_part>& parts)
{
    if (value != nullptr)
    {
        parts.push_back({part_kind::property, name, value});
    }
}

void list_function(const PyFunctionObject& function, std::vector<object_part>& parts)
{
    static auto* const code = PyUnicode_InternFromString("__code__");
    static auto* const defaults = PyUnicode_InternFromString("__defaults__");
    static auto* const keywords = PyUnicode_InternFromString("__kwdefaults__");
    static auto* const closure = PyUnicode_InternFromString("__closure__");
    list_field(code, function.func_code, parts);
    list_field(defaults, function.func_defaults, parts);
    list_field(keywords, function.func_kwdefaults, parts);
    list_field(closure, function.func_closure, parts);
    if (function.func_dict != nullptr)
    {
        list_entries(function.func_dict, part_kind::attribute, parts);
    }
}

/// Iterates as `base` does, since a subclass may have an `__iter__` of its own.
void list_iterated(PyObject* object, const PyTypeObject* base, part_kind kind, std::vector<object_part>& parts)
{
    const auto iterator = py::reinterpret_steal<py::object>(base->tp_iter(object));
    if (!iterator)
    {
        throw py::error_already_set();
    }
    for (const auto item : iterator)
    {
        const auto is_member = kind == part_kind::member;
        parts.push_back({kind, is_member ? item.ptr() : nullptr, is_member ? Py_True : item.ptr()});
    }
}

/// The dictionary of an instance's attributes, which the instance keeps alive, or null.
PyObject* attributes_in(PyObject* object)
{
    if (Py_TYPE(object)->tp_dictoffset == 0)
    {
        return nullptr;
    }
    const auto found = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object, nullptr));
    PyErr_Clear();
    return found && PyDict_Check(found.ptr()) ? found.ptr() : nullptr;
}

void list_referents(PyObject* object, const PyTypeObject* base, std::vector<object_part>& parts)
{
    if (base->tp_traverse == nullptr || PyObject_IS_GC(object) == 0)
    {
        return;
    }
    const auto first = static_cast<std::ptrdiff_t>(parts.size());
    auto* const attributes = attributes_in(object);
    const auto add = [](PyObject* value, void* list)
    {
        static_cast<std::vector<object_part>*>(list)->push_back({part_kind::referent, nullptr, value});
        return 0;
    };
    base->tp_traverse(object, add, &parts);
    const auto is_listed_elsewhere = [&](const object_part& part)
    { return part.value == attributes || part.value == reinterpret_cast<PyObject*>(Py_TYPE(object)); };
    parts.erase(std::remove_if(parts.begin() + first, parts.end(), is_listed_elsewhere), parts.end());
}

/// An `OrderedDict` has its order apart from its entries. It shows the collector its keys first, and in that order.
void list_order(PyObject* object, std::vector<object_part>& parts)
{
    const auto first = parts.size();
    list_referents(object, &PyODict_Type, parts);
    parts.resize(std::min(parts.size(), first + static_cast<std::size_t>(PyDict_GET_SIZE(object))));
}
} // namespace

object_layout::object_layout(PyTypeObject* type) : m_base(type)
{
    for (; is_written_in_python(m_base) && m_base->tp_base != nullptr; m_base = m_base->tp_base)
    {
        for (const auto* member = m_base->tp_members; member != nullptr && member->name != nullptr; ++member)
        {
            if (member->type == T_OBJECT_EX)
            {
                m_slots.push_back({py::str(member->name), member->offset});
            }
        }
    }
    m_shape = shape_of(m_base);
}

object_layout::shape object_layout::shape_of(PyTypeObject* base)
{
    const auto is_a = [base](PyTypeObject& other) { return PyType_IsSubtype(base, &other) != 0; };
    const std::string_view name = base->tp_name;
    if (base->tp_basicsize == PyBaseObject_Type.tp_basicsize || is_a(PyModule_Type) || name == "types.SimpleNamespace")
    {
        return shape::plain;
    }
    if (is_a(PyList_Type) || is_a(PyTuple_Type))
    {
        return shape::list_or_tuple;
    }
    for (const auto& [other, found] : {std::pair{&PyDict_Type, shape::dictionary},
                                       {&PySet_Type, shape::set},
                                       {&PyFunction_Type, shape::function},
                                       {&PyCell_Type, shape::cell},
                                       {&PyType_Type, shape::type}})
    {
        if (is_a(*other))
        {
            return found;
        }
    }
    return name == "collections.deque" ? shape::deque : shape::compiled;
}

void object_layout::list_parts(PyObject* object, std::vector<object_part>& parts) const
{
    // Parts without a key come first, so that a part's place in the list is its position in its owner.
    list_contents(object, parts);
    for (const auto& [name, offset] : m_slots)
    {
        if (auto* value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset))
        {
            parts.push_back({part_kind::slot, name.ptr(), value});
        }
    }
    if (auto* attributes = m_shape == shape::function || m_shape == shape::type ? nullptr : attributes_in(object);
        attributes != nullptr && attributes != object)
    {
        list_entries(attributes, part_kind::attribute, parts);
    }
}

void object_layout::list_contents(PyObject* object, std::vector<object_part>& parts) const
{
    static auto* const contents = PyUnicode_InternFromString("cell_contents");
    switch (m_shape)
    {
    case shape::plain: break;
    case shape::dictionary:
        if (PyODict_Check(object))
        {
            list_order(object, parts);
        }
        list_entries(object, part_kind::item, parts);
        break;
    case shape::list_or_tuple:
        for (Py_ssize_t index = 0; index < Py_SIZE(object); ++index)
        {
            auto* item = PySequence_Fast_ITEMS(object)[index];
            parts.push_back({part_kind::element, nullptr, item == nullptr ? Py_None : item});
        }
        break;
    case shape::deque: list_iterated(object, m_base, part_kind::element, parts); break;
    case shape::set: list_iterated(object, m_base, part_kind::member, parts); break;
    case shape::function: list_function(*reinterpret_cast<PyFunctionObject*>(object), parts); break;
    case shape::cell: list_field(contents, PyCell_GET(object), parts); break;
    case shape::type:
        if (auto* members = reinterpret_cast<PyTypeObject*>(object)->tp_dict)
        {
            list_entries(members, part_kind::attribute, parts);
        }
        break;
    case shape::compiled: list_referents(object, m_base, parts); break;
    }
}

std::uint64_t version_of([[maybe_unused]] PyObject* dictionary)
{
#if PY_VERSION_HEX < 0x030E0000
    const auto* fields = reinterpret_cast<PyDictObject*>(dictionary);
    // An object's attributes can be written without going through its `__dict__`, which then keeps its version.
    if (fields->ma_values == nullptr)
    {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
        return fields->ma_version_tag;
#pragma GCC diagnostic pop
    }
#endif
    return 0;
}
} // namespace xdist
