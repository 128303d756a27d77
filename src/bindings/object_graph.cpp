#include <pybind11/stl.h>

#include <limits>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// What some values hold, however deep and in whatever container. It follows the garbage collector's references, so it
/// runs none of their code, and it keeps every object alive. Modules, classes and the globals of functions end it.
class object_graph
{
public:
    /// Instances of `leaves` are not looked into, and `left_out` objects are not entered at all.
    object_graph(const py::list& roots, py::tuple leaves, const py::list& left_out) : m_leaf_kinds(std::move(leaves))
    {
        for (const auto object : left_out)
        {
            m_left_out.insert(object.ptr());
        }
        // One root after another, so that an object's way starts at the first root that has it.
        for (const auto root : roots)
        {
            auto next = m_nodes.size();
            for (reach(root.ptr(), none); next < m_nodes.size(); ++next)
            {
                look_into(next);
            }
        }
    }

    bool contains(py::handle value) const { return m_numbers.contains(value.ptr()); }

    /// The objects of those classes that the values `among` hold, or else that any root does.
    py::list instances(const py::tuple& kinds, const std::optional<py::list>& among) const
    {
        py::list found;
        const auto add = [&](number at)
        {
            if (is_instance(m_nodes[at].object.ptr(), kinds))
            {
                found.append(m_nodes[at].object);
            }
            return true;
        };
        if (among)
        {
            visit(*among, add);
        }
        for (number at = 0; !among && at < m_nodes.size(); ++at)
        {
            add(at);
        }
        return found;
    }

    /// The ids of the targets, and of every object that holds one.
    py::set holders(const py::list& targets) const
    {
        // Each object has a linked list of its holders, which starts at its `latest`.
        std::vector<number> latest(m_nodes.size(), none);
        std::vector<std::pair<number, number>> holder_and_earlier;
        holder_and_earlier.reserve(m_parts.size());
        for (number at = 0; at < m_nodes.size(); ++at)
        {
            for (const auto part : parts_of(at))
            {
                holder_and_earlier.emplace_back(at, std::exchange(latest[part], holder_and_earlier.size()));
            }
        }
        py::set ids;
        auto pending = numbers_of(targets);
        std::unordered_set<number> seen(pending.begin(), pending.end());
        while (!pending.empty())
        {
            const auto at = pending.back();
            pending.pop_back();
            ids.add(py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(m_nodes[at].object.ptr())));
            for (auto edge = latest[at]; edge != none; edge = holder_and_earlier[edge].second)
            {
                if (seen.insert(holder_and_earlier[edge].first).second)
                {
                    pending.push_back(holder_and_earlier[edge].first);
                }
            }
        }
        return ids;
    }

    /// Whether the values take more than `limit` bytes. `size_of` is asked about the objects that hold no others.
    bool is_larger(const py::list& values, std::size_t limit, const py::function& size_of) const
    {
        std::size_t total = 0;
        visit(values,
              [&](number at)
              {
                  total +=
                      m_nodes[at].size + (m_nodes[at].is_opaque ? size_of(m_nodes[at].object).cast<std::size_t>() : 0);
                  return total <= limit;
              });
        return total > limit;
    }

    /// The objects from a root to the value, or none if the graph lacks the value.
    py::list way_to(py::handle value) const
    {
        py::list way;
        const auto found = m_numbers.find(value.ptr());
        for (auto at = found == m_numbers.end() ? none : found->second; at != none; at = m_nodes[at].holder)
        {
            way.append(m_nodes[at].object);
        }
        way.attr("reverse")();
        return way;
    }

    /// The first root that holds the value, or None.
    py::object root_of(py::handle value) const
    {
        const auto found = m_numbers.find(value.ptr());
        auto at = found == m_numbers.end() ? none : found->second;
        while (at != none && m_nodes[at].holder != none)
        {
            at = m_nodes[at].holder;
        }
        return at == none ? py::none() : m_nodes[at].object;
    }

    /// Each text, or each of the `wanted` texts, with the first object that holds it. A root's holder is None.
    py::dict texts(const std::optional<py::set>& wanted) const
    {
        py::dict found;
        for (const auto& [text, holder] : m_texts)
        {
            if ((!wanted || wanted->contains(text)) && !found.contains(text))
            {
                found[text] = holder == none ? py::none() : m_nodes[holder].object;
            }
        }
        return found;
    }

    /// The texts' hashes in order, as machine words, which is far less to keep than the texts.
    py::bytes hashes_of_texts() const
    {
        std::vector<Py_hash_t> hashes;
        hashes.reserve(m_texts.size());
        for (const auto& [text, holder] : m_texts)
        {
            hashes.push_back(py::hash(text));
        }
        std::ranges::sort(hashes);
        return {reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(Py_hash_t)};
    }

private:
    using number = std::size_t;
    static constexpr number none = std::numeric_limits<number>::max();
    static constexpr std::size_t size_of_object = 64;

    struct node
    {
        py::object object;
        /// The object through which this one was first reached.
        number holder = none;
        std::size_t first_part = 0;
        std::size_t end_of_parts = 0;
        /// A rough count of the bytes of the object, with its numbers and texts.
        std::size_t size = size_of_object;
        bool is_opaque = false;
    };

    static bool is_instance(PyObject* object, const py::tuple& kinds)
    {
        return std::ranges::any_of(std::span(PySequence_Fast_ITEMS(kinds.ptr()), kinds.size()), [&](PyObject* kind)
                                   { return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(kind)); });
    }

    std::span<const number> parts_of(number at) const
    {
        return std::span(m_parts).subspan(m_nodes[at].first_part, m_nodes[at].end_of_parts - m_nodes[at].first_part);
    }

    std::vector<number> numbers_of(const py::list& values) const
    {
        std::vector<number> numbers;
        for (const auto value : values)
        {
            if (const auto found = m_numbers.find(value.ptr()); found != m_numbers.end())
            {
                numbers.push_back(found->second);
            }
        }
        return numbers;
    }

    /// Visits all that the values hold, until `goes_on` returns false.
    template <class Visitor>
    void visit(const py::list& values, const Visitor& goes_on) const
    {
        std::unordered_set<number> seen;
        for (auto pending = numbers_of(values); !pending.empty();)
        {
            const auto at = pending.back();
            pending.pop_back();
            if (!seen.insert(at).second)
            {
                continue;
            }
            if (!goes_on(at))
            {
                return;
            }
            std::ranges::copy(parts_of(at), std::back_inserter(pending));
        }
    }

    void reach(PyObject* object, number holder)
    {
        std::size_t size = sizeof(PyObject*);
        if (object == nullptr || m_left_out.contains(object))
        {
            return;
        }
        if (PyUnicode_CheckExact(object))
        {
            m_texts.emplace_back(py::reinterpret_borrow<py::object>(object), holder);
            size += static_cast<std::size_t>(PyUnicode_GET_LENGTH(object));
        }
        else if (!(object == Py_None || PyLong_CheckExact(object) || PyBool_Check(object) ||
                   PyFloat_CheckExact(object) || PyType_Check(object) || PyModule_Check(object) ||
                   PyCode_Check(object) || PyFrame_Check(object)))
        {
            const auto [found, is_new] = m_numbers.try_emplace(object, m_nodes.size());
            if (is_new)
            {
                m_nodes.push_back({.object = py::reinterpret_borrow<py::object>(object), .holder = holder});
            }
            if (holder != none)
            {
                m_parts.push_back(found->second);
            }
        }
        if (holder != none)
        {
            m_nodes[holder].size += size;
        }
    }

    void look_into(number at)
    {
        auto* object = m_nodes[at].object.ptr();
        m_nodes[at].first_part = m_parts.size();
        if (PyFunction_Check(object))
        {
            const auto* function = reinterpret_cast<PyFunctionObject*>(object);
            for (auto* part :
                 {function->func_closure, function->func_defaults, function->func_kwdefaults, function->func_dict})
            {
                reach(part, at);
            }
        }
        else if (PyObject_IS_GC(object) == 0 || Py_TYPE(object)->tp_traverse == nullptr ||
                 is_instance(object, m_leaf_kinds))
        {
            m_nodes[at].is_opaque = true;
        }
        else
        {
            std::pair<object_graph*, number> place(this, at);
            const visitproc on_part = [](PyObject* part, void* given)
            {
                const auto [graph, holder] = *static_cast<std::pair<object_graph*, number>*>(given);
                graph->reach(part, holder);
                return 0;
            };
            Py_TYPE(object)->tp_traverse(object, on_part, &place);
        }
        m_nodes[at].end_of_parts = m_parts.size();
    }

    py::tuple m_leaf_kinds;
    std::unordered_set<PyObject*> m_left_out;
    std::vector<node> m_nodes;
    std::unordered_map<PyObject*, number> m_numbers;
    std::vector<number> m_parts;
    std::vector<std::pair<py::object, number>> m_texts;
};
} // namespace

void bind_object_graph(py::module_& module)
{
    py::class_<object_graph>(module, "ObjectGraph")
        .def(py::init<const py::list&, py::tuple, const py::list&>())
        .def("__contains__", &object_graph::contains)
        .def("instances", &object_graph::instances)
        .def("holders", &object_graph::holders)
        .def("is_larger", &object_graph::is_larger)
        .def("root_of", &object_graph::root_of)
        .def("way_to", &object_graph::way_to)
        .def("texts", &object_graph::texts)
        .def("hashes_of_texts", &object_graph::hashes_of_texts);
}
} // namespace xdist
