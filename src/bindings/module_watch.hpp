#pragma once

#include <deque>
#include <limits>
#include <memory_resource>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "bindings/object_parts.hpp"

namespace xdist
{
/// Remembers all that some modules hold, however deep and in whatever kind of object, and says what has changed since
/// the last look. Objects are compared by identity, since `==` could run any library's code.
///
/// It keeps no data alive. For a container it has only the address, which it follows only after the container's owner
/// has been seen to hold it still. Another object of the same class at that address is compared as if it were the old.
class module_watch
{
public:
    /// How the instances of a class are watched. Python's `Treatment` has the same numbers.
    enum class treatment : std::uint8_t
    {
        /// Only its replacement is seen.
        whole,
        by_parts,
        /// By its parts, and by a digest if compiled code holds some of its state.
        by_digest,
        /// By the parts that `rules.parts_of` gives.
        by_asking
    };

    /// `rules` is Python's `watching.Rules`.
    explicit module_watch(pybind11::object rules);

    /// Watches the modules by name. An object that an earlier call has reached stays under those earlier modules.
    void add(const pybind11::dict& modules);
    void remove(const pybind11::str& name);

    /// Returns (owner's serial, kind, key, the value before) for each place that has changed. A quick look leaves out
    /// what lies deep or in functions, digests and asked parts. New values are watched too if `adopts`, and otherwise
    /// only kept.
    pybind11::list look(bool is_quick, bool adopts);

    /// Changes, as from `look`, for the places where a new module has turned out to hold the notebook's code. Its
    /// import took that from a patch, which a rank's import will not find.
    pybind11::list take_captured();

    /// The module's name and the steps to an object, as of the last look, or None if that did not reach the object.
    pybind11::object place_of_serial(std::uint64_t serial) const;
    pybind11::object place_of_address(std::uintptr_t address) const;

    /// The parts of any object, as (step, value), without those that the watch ignores.
    pybind11::list parts_of(pybind11::handle value);

private:
    using number = std::uint32_t;
    static constexpr auto none = std::numeric_limits<number>::max();

    struct kind_facts
    {
        pybind11::object type;
        object_layout layout;
        treatment how;
    };
    struct edge
    {
        pybind11::object key;
        /// The value, unless it has a node.
        pybind11::object kept;
        number child = none;
        part_kind kind{};
    };
    struct node
    {
        PyObject* object = nullptr;
        /// The dictionary that holds all of the object's parts, if there is one that lives as long as the object.
        PyObject* table = nullptr;
        /// What `signature_of` gave when the edges were last right.
        std::uint64_t signature = 0;
        number parent = none;
        /// The last look that reached the node.
        number reached = 0;
        const kind_facts* facts = nullptr;
        /// The object itself if it is code, which a patch's undoing puts back, or a wrapper such as a bound method,
        /// whose parts cannot be written and so could not show that another wrapper had taken its address.
        pybind11::object kept;
        pybind11::object digest;
        std::vector<edge> edges;
        number batch = 0;
        /// How often this entry of `m_nodes` has been used before.
        number generation = 0;
        unsigned depth = 0;
        bool is_walked = false;
        bool is_quick = false;
    };
    struct root
    {
        pybind11::object name;
        number at;
    };
    /// What one look has found so far.
    struct findings
    {
        pybind11::list changes;
        /// Edges whose values are new, as (owner, position).
        std::vector<std::pair<number, number>> fresh;
        /// Nodes that have changed in a way that no step can spell.
        std::unordered_map<number, pybind11::object> changed_within;
        /// Objects that a later module is to own, each with the numbers of its holder's node and its own.
        std::vector<std::pair<std::pair<number, number>, pybind11::object>> of_later_batches;
        /// References that are dropped once the look has ended.
        std::vector<pybind11::object> released;
        /// Whether the look gives each node a new parent and a new place in the order.
        bool is_ordering = false;
    };

    const kind_facts& facts_of(PyObject* object);
    bool is_the_notebooks(PyObject* object) const;
    bool is_watchable(PyObject* object);
    bool is_foreign(PyObject* module_name);
    /// Fills `m_parts`, and returns what keeps asked parts alive.
    pybind11::object read_parts(PyObject* object, const kind_facts& facts);
    PyObject* value_of(const edge& part) const;
    number new_node(PyObject* object, number parent, number batch);
    void put_in_order(number at);
    /// A number that changes with the addresses of the object's parts.
    std::uint64_t signature_of(const node& one);
    bool is_node_of(number at, pybind11::handle value);
    void walk(std::deque<std::pair<number, pybind11::object>>& pending);
    void link(number owner, number position, std::deque<std::pair<number, pybind11::object>>& pending);

    static bool is_digested(const node& one)
    {
        return one.facts->how == treatment::by_digest && one.facts->layout.is_compiled();
    }
    void prefetch(std::span<const number> ahead) const;
    void look_into(bool is_quick, bool adopts, findings& found);
    void look_in_order(bool is_quick, findings& found);
    /// Starts from the modules, since an object that one holder has dropped may have another.
    void find_ways_anew(findings& found);
    void reach_from(std::deque<std::pair<number, pybind11::object>>& pending, number batch, findings& found);
    /// Returns whether the node's children can be followed.
    bool compare(number at, findings& found);
    void take_changes(number at, findings& found);
    void report_changes_within(findings& found);
    /// Whether `m_parts` starts with the same elements.
    bool has_same_elements(const std::vector<edge>& old) const;
    void report_contents(number at, const std::vector<edge>& old, findings& found) const;
    pybind11::tuple change_at(number at, const pybind11::tuple& step, pybind11::handle before) const;
    pybind11::object before_of(const edge& part) const;
    void free_unreached(findings& found);
    pybind11::object place_at(number at) const;

    pybind11::object m_rules;
    pybind11::object m_ignored_names;
    pybind11::object m_absent;
    pybind11::object m_unknown;
    pybind11::dict m_foreign;
    std::unordered_map<PyTypeObject*, kind_facts> m_kinds;
    std::deque<node> m_nodes;
    std::vector<number> m_free;
    std::pmr::unsynchronized_pool_resource m_memory;
    std::pmr::unordered_map<PyObject*, number> m_numbers{&m_memory};
    /// Callable objects, such as a `partial`, that something other than an import has put into a module.
    std::unordered_set<PyObject*> m_put_by_hand;
    pybind11::list m_captured;
    std::vector<root> m_roots;
    /// The nodes of a quick look and then the other nodes, each after its parent.
    std::vector<number> m_quick;
    std::vector<number> m_rest;
    /// Where the nodes that are newer than the last look begin in `m_rest`.
    std::size_t m_first_new = 0;
    bool m_has_orphans = false;
    std::vector<object_part> m_parts;
    number m_look = 1;
    number m_batches = 0;
};

/// What a compiled object shows the garbage collector, in the order that a step of the kind `referent` counts.
pybind11::list referents_of(pybind11::handle value);
} // namespace xdist
