#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace xdist
{
/// How an object holds a part. Python's `Step.kind` has the same names.
enum class part_kind : std::uint8_t
{
    attribute,
    /// An entry of a dictionary.
    item,
    /// An entry of a list, tuple or deque, whose key is its position.
    element,
    member,
    /// A field of a function or a closure cell.
    property,
    slot,
    /// What a compiled object shows the garbage collector. It can be read by its position, and not written.
    referent,
    /// A part that only Python code can find. Its key is a whole `Step`.
    asked
};

/// The pointers are borrowed from the part's owner, and hold until any Python code runs.
struct object_part
{
    part_kind kind;
    PyObject* key;
    PyObject* value;
};

/// Where the instances of one class keep their parts.
class object_layout
{
public:
    explicit object_layout(PyTypeObject* type);

    /// Appends all that the object holds. It runs no Python code, so a proxy or a lazy object stays as it is.
    void list_parts(PyObject* object, std::vector<object_part>& parts) const;

    /// Whether an instance may also hold state in compiled code, which `list_parts` cannot show.
    bool is_compiled() const { return m_shape == shape::compiled; }

private:
    enum class shape : std::uint8_t
    {
        plain,
        dictionary,
        list_or_tuple,
        deque,
        set,
        function,
        cell,
        type,
        compiled
    };
    struct slot
    {
        pybind11::object name;
        Py_ssize_t offset;
    };

    static shape shape_of(PyTypeObject* base);
    void list_contents(PyObject* object, std::vector<object_part>& parts) const;

    /// The first class in the line of bases that was not made by a `class` statement.
    PyTypeObject* m_base;
    shape m_shape;
    std::vector<slot> m_slots;
};

/// A number that changes whenever the dictionary does, or 0 where Python keeps none that can be trusted.
std::uint64_t version_of(PyObject* dictionary);
} // namespace xdist
