#include "bindings/module_watch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace py = pybind11;

namespace xdist
{
namespace
{
constexpr unsigned deepest_of_quick_look = 3;

py::object held(PyObject* object)
{
    return py::reinterpret_borrow<py::object>(object);
}

bool is_code(PyObject* object)
{
    return PyFunction_Check(object) || PyType_Check(object) || PyModule_Check(object);
}

/// The name of the module that defines a function or class, or null.
PyObject* home_of(PyObject* object)
{
    static auto* const name = PyUnicode_InternFromString("__name__");
    static auto* const home = PyUnicode_InternFromString("__module__");
    if (PyFunction_Check(object))
    {
        return PyDict_GetItem(PyFunction_GET_GLOBALS(object), name);
    }
    auto* const members = PyType_Check(object) ? reinterpret_cast<PyTypeObject*>(object)->tp_dict : nullptr;
    return members == nullptr ? nullptr : PyDict_GetItem(members, home);
}

py::tuple step_of(part_kind kind, const py::object& key, std::size_t position)
{
    static constexpr std::array names{"attribute", "item", "item", "member", "property", "slot", "referent"};
    if (kind == part_kind::asked)
    {
        return key;
    }
    return py::make_tuple(names.at(static_cast<std::size_t>(kind)), key ? key : py::int_(position));
}
} // namespace

module_watch::module_watch(py::object rules)
    : m_rules(std::move(rules)), m_ignored_names(m_rules.attr("IGNORED_NAMES")),
      m_absent(m_rules.attr("Mark").attr("ABSENT")), m_unknown(m_rules.attr("Mark").attr("UNKNOWN"))
{
}

const module_watch::kind_facts& module_watch::facts_of(PyObject* object)
{
    auto* const type = Py_TYPE(object);
    if (const auto known = m_kinds.find(type); known != m_kinds.end())
    {
        return known->second;
    }
    auto kept = held(reinterpret_cast<PyObject*>(type));
    const auto how = static_cast<treatment>(m_rules.attr("treatment_of")(kept).cast<int>());
    return m_kinds.emplace(type, kind_facts{std::move(kept), object_layout(type), how}).first->second;
}

bool module_watch::is_foreign(PyObject* module_name)
{
    if (module_name == nullptr || !PyUnicode_CheckExact(module_name))
    {
        return false;
    }
    if (auto* known = PyDict_GetItem(m_foreign.ptr(), module_name))
    {
        return known == Py_True;
    }
    const auto name = held(module_name);
    const auto answer = m_rules.attr("is_foreign")(name);
    m_foreign[name] = answer;
    return answer.cast<bool>();
}

bool module_watch::is_the_notebooks(PyObject* object) const
{
    auto* const home = home_of(object);
    if (home != nullptr && PyUnicode_CheckExact(home))
    {
        return PyUnicode_CompareWithASCIIString(home, "__main__") == 0;
    }
    return Py_TYPE(object)->tp_call != nullptr && m_put_by_hand.contains(object);
}

bool module_watch::is_watchable(PyObject* object)
{
    static auto* const spec = PyUnicode_InternFromString("__spec__");
    if (PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyCode_Check(object) || object == Py_None)
    {
        return false;
    }
    if (PyFunction_Check(object) || PyType_Check(object))
    {
        const auto is_fixed = PyType_Check(object) &&
                              PyType_HasFeature(reinterpret_cast<PyTypeObject*>(object), Py_TPFLAGS_IMMUTABLETYPE) != 0;
        return !is_fixed && !is_foreign(home_of(object));
    }
    if (PyCFunction_Check(object))
    {
        // A compiled function matters only as the bound method of an object that has state.
        auto* const receiver = PyCFunction_GET_SELF(object);
        return receiver != nullptr && !PyType_Check(receiver) && facts_of(receiver).how != treatment::whole;
    }
    if (PyTuple_CheckExact(object))
    {
        const std::span items(PySequence_Fast_ITEMS(object), static_cast<std::size_t>(PyTuple_GET_SIZE(object)));
        return std::ranges::any_of(items, [this](PyObject* item) { return facts_of(item).how != treatment::whole; });
    }
    // A module's globals are watched under the module.
    if (PyDict_CheckExact(object))
    {
        return PyDict_GetItem(object, spec) == nullptr;
    }
    return facts_of(object).how != treatment::whole;
}

py::object module_watch::read_parts(PyObject* object, const kind_facts& facts)
{
    if (facts.how == treatment::by_asking)
    {
        py::list asked = m_rules.attr("parts_of")(py::handle(object));
        m_parts.clear();
        for (const auto pair : asked)
        {
            m_parts.push_back({part_kind::asked, PyTuple_GET_ITEM(pair.ptr(), 0), PyTuple_GET_ITEM(pair.ptr(), 1)});
        }
        return asked;
    }
    m_parts.clear();
    facts.layout.list_parts(object, m_parts);
    std::erase_if(m_parts,
                  [this](const object_part& part)
                  {
                      return part.kind == part_kind::attribute && PyUnicode_CheckExact(part.key) &&
                             PyUnicode_GET_LENGTH(part.key) > 0 && PyUnicode_READ_CHAR(part.key, 0) == '_' &&
                             PySet_Contains(m_ignored_names.ptr(), part.key) == 1;
                  });
    return {};
}

PyObject* module_watch::value_of(const edge& part) const
{
    return part.child == none ? part.kept.ptr() : m_nodes[part.child].object;
}

module_watch::number module_watch::new_node(PyObject* object, number parent, number batch)
{
    const auto& facts = facts_of(object);
    if (m_free.empty())
    {
        m_free.push_back(static_cast<number>(m_nodes.size()));
        m_nodes.emplace_back();
    }
    const auto at = m_free.back();
    m_free.pop_back();
    auto& made = m_nodes[at];
    made.object = object;
    made.parent = parent;
    made.reached = m_look;
    made.facts = &facts;
    made.batch = batch;
    const auto is_wrapper = facts.layout.is_compiled() && facts.how == treatment::by_parts;
    made.kept = is_code(object) || is_wrapper ? held(object) : py::object();
    if (PyType_Check(object))
    {
        made.table = reinterpret_cast<PyTypeObject*>(object)->tp_dict;
    }
    else if (PyModule_Check(object))
    {
        made.table = PyModule_GetDict(object);
    }
    else if (PyDict_CheckExact(object))
    {
        made.table = object;
    }
    m_numbers[object] = at;
    put_in_order(at);
    return at;
}

void module_watch::put_in_order(number at)
{
    auto& one = m_nodes[at];
    one.depth = one.parent == none ? 0 : m_nodes[one.parent].depth + 1;
    // A registry is a table near the top of a module, and not behind a function or a wrapper.
    const auto is_wrapper = one.kept && one.table == nullptr && one.parent != none;
    one.is_quick = !is_wrapper && one.facts->how != treatment::by_asking && !is_digested(one) &&
                   one.depth <= deepest_of_quick_look && (one.parent == none || m_nodes[one.parent].is_quick);
    (one.is_quick ? m_quick : m_rest).push_back(at);
}

std::uint64_t module_watch::signature_of(const node& one)
{
    if (const auto version = one.table == nullptr ? 0 : version_of(one.table); version != 0)
    {
        return version;
    }
    m_parts.clear();
    one.facts->layout.list_parts(one.object, m_parts);
    std::uint64_t mixed = 0;
    for (const auto& part : m_parts)
    {
        for (const auto* address : {part.key, part.value})
        {
            mixed = std::rotl((mixed ^ reinterpret_cast<std::uintptr_t>(address)) * 0x9E3779B97F4A7C15U, 29);
        }
    }
    return mixed;
}

bool module_watch::is_node_of(number at, py::handle value)
{
    // An object may have died since the last look, and left its address to this one.
    const auto& one = m_nodes[at];
    return one.kept || !one.is_walked ||
           (one.facts->type.is(py::type::handle_of(value)) && signature_of(one) == one.signature);
}

void module_watch::link(number owner, number position, std::deque<std::pair<number, py::object>>& pending)
{
    const auto value = m_nodes[owner].edges[position].kept;
    if (!value)
    {
        return;
    }
    if (is_the_notebooks(value.ptr()))
    {
        const auto& part = m_nodes[owner].edges[position];
        m_captured.append(change_at(owner, step_of(part.kind, part.key, position), m_unknown));
        return;
    }
    if (!is_watchable(value.ptr()))
    {
        return;
    }
    const auto known = m_numbers.find(value.ptr());
    auto child = known == m_numbers.end() ? none : known->second;
    if (child == none || !is_node_of(child, value))
    {
        child = new_node(value.ptr(), owner, m_nodes[owner].batch);
        pending.emplace_back(child, value);
    }
    auto& part = m_nodes[owner].edges[position];
    part.child = child;
    part.kept = py::object();
}

void module_watch::walk(std::deque<std::pair<number, py::object>>& pending)
{
    for (; !pending.empty(); pending.pop_front())
    {
        auto& one = m_nodes[pending.front().first];
        if (is_digested(one))
        {
            // Reading the parts gives an object its dictionary, which changes its pickle.
            signature_of(one);
            one.digest = m_rules.attr("digest_of")(pending.front().second);
            one.digest = one.digest.is_none() ? py::object() : one.digest;
        }
        one.signature = signature_of(one);
        one.is_walked = true;
        const auto asked = read_parts(one.object, *one.facts);
        one.edges.reserve(m_parts.size());
        for (const auto& part : m_parts)
        {
            one.edges.push_back({.key = held(part.key), .kept = held(part.value), .kind = part.kind});
        }
        for (number position = 0; position < one.edges.size(); ++position)
        {
            link(pending.front().first, position, pending);
        }
    }
}

void module_watch::add(const py::dict& modules)
{
    std::deque<std::pair<number, py::object>> pending;
    ++m_batches;
    for (const auto& [name, module] : modules)
    {
        const auto at = new_node(module.ptr(), none, m_batches);
        m_nodes[at].kept = held(module.ptr());
        m_roots.push_back({held(name.ptr()), at});
        pending.emplace_back(at, held(module.ptr()));
    }
    walk(pending);
}

void module_watch::remove(const py::str& name)
{
    std::erase_if(m_roots, [&](const root& one) { return one.name.equal(name); });
    m_has_orphans = true;
}

py::list module_watch::look(bool is_quick, bool adopts)
{
    findings found;
    try
    {
        look_into(is_quick, adopts, found);
    }
    catch (const py::error_already_set&)
    {
        // A Stop can end a look in one of its calls to Python, and no later look would find these changes again.
        m_captured += found.changes;
        m_has_orphans = true;
        m_first_new = m_rest.size();
        throw;
    }
    return found.changes;
}

void module_watch::look_into(bool is_quick, bool adopts, findings& found)
{
    ++m_look;
    if (is_quick || !m_has_orphans)
    {
        look_in_order(is_quick, found);
        report_changes_within(found);
    }
    if (!is_quick && m_has_orphans)
    {
        ++m_look;
        find_ways_anew(found);
        report_changes_within(found);
        free_unreached(found);
        m_has_orphans = false;
    }
    std::deque<std::pair<number, py::object>> pending;
    for (const auto& [owner, position] : found.fresh)
    {
        // Code is pickled by its name, so what is changed in it later has to be seen even where it was put by hand.
        if (const auto& kept = m_nodes[owner].edges[position].kept; kept && (adopts || is_code(kept.ptr())))
        {
            link(owner, position, pending);
        }
        else if (kept && PyCallable_Check(kept.ptr()) != 0 && !PyCFunction_Check(kept.ptr()))
        {
            m_put_by_hand.insert(kept.ptr());
        }
    }
    walk(pending);
    m_first_new = m_rest.size();
}

void module_watch::prefetch(std::span<const number> ahead) const
{
    // A look waits for memory most of its time: first for a node, and then for that node's object.
    constexpr std::size_t distance = 8;
    if (ahead.size() > 2 * distance)
    {
        __builtin_prefetch(&m_nodes[ahead[2 * distance]]);
        const auto& soon = m_nodes[ahead[distance]];
        const auto* object = reinterpret_cast<const char*>(soon.table == nullptr ? soon.object : soon.table);
        __builtin_prefetch(object);
        __builtin_prefetch(object + 64);
    }
}

void module_watch::look_in_order(bool is_quick, findings& found)
{
    for (const auto& one : m_roots)
    {
        m_nodes[one.at].reached = m_look;
    }
    std::deque<std::pair<number, py::object>> for_python;
    // What has been added since the last look is compared in full, since only the import that added it has run.
    const auto rest = std::span(m_rest).subspan(is_quick ? m_first_new : 0);
    // No Python code runs in this loop, so an object stays where its parent was seen to hold it.
    for (const auto order : {std::span(m_quick), rest})
    {
        for (std::size_t position = 0; position < order.size(); ++position)
        {
            prefetch(order.subspan(position));
            const auto at = order[position];
            auto& one = m_nodes[at];
            if (m_nodes[one.parent == none ? at : one.parent].reached != m_look)
            {
                continue;
            }
            if (one.facts->how == treatment::by_asking || one.digest)
            {
                for_python.emplace_back(at, held(one.object));
            }
            else
            {
                one.reached = compare(at, found) ? m_look : 0;
            }
        }
    }
    for (const auto& [at, object] : for_python)
    {
        m_nodes[at].reached = m_look;
    }
    reach_from(for_python, none, found);
}

void module_watch::find_ways_anew(findings& found)
{
    m_quick.clear();
    m_rest.clear();
    found.is_ordering = true;
    std::deque<std::pair<number, py::object>> pending;
    for (auto next = m_roots.begin(); next != m_roots.end();)
    {
        const auto batch = m_nodes[next->at].batch;
        for (; next != m_roots.end() && m_nodes[next->at].batch == batch; ++next)
        {
            m_nodes[next->at].reached = m_look;
            pending.emplace_back(next->at, m_nodes[next->at].kept);
        }
        reach_from(pending, batch, found);
    }
    // What only an earlier module still holds passes to that module.
    for (const auto& [owner, value] : std::exchange(found.of_later_batches, {}))
    {
        if (auto& child = m_nodes[owner.second]; child.reached != m_look)
        {
            child.reached = m_look;
            child.parent = owner.first;
            pending.emplace_back(owner.second, value);
            reach_from(pending, none, found);
        }
    }
}

void module_watch::reach_from(std::deque<std::pair<number, py::object>>& pending, number batch, findings& found)
{
    for (; !pending.empty(); pending.pop_front())
    {
        const auto at = pending.front().first;
        auto& one = m_nodes[at];
        if (one.digest && !one.digest.equal(m_rules.attr("digest_of")(pending.front().second)))
        {
            found.changed_within.emplace(at, pending.front().second);
            continue;
        }
        if (!compare(at, found))
        {
            continue;
        }
        if (found.is_ordering)
        {
            put_in_order(at);
        }
        for (const auto& part : one.edges)
        {
            if (part.child == none || m_nodes[part.child].reached == m_look)
            {
                continue;
            }
            auto& child = m_nodes[part.child];
            if (!found.is_ordering && child.parent != at)
            {
                continue;
            }
            if (child.batch > batch)
            {
                found.of_later_batches.push_back({{at, part.child}, held(child.object)});
                continue;
            }
            child.reached = m_look;
            child.parent = at;
            pending.emplace_back(part.child, held(child.object));
        }
    }
}

bool module_watch::compare(number at, findings& found)
{
    auto& one = m_nodes[at];
    if (!one.kept && one.facts->type.ptr() != reinterpret_cast<PyObject*>(Py_TYPE(one.object)))
    {
        found.changed_within.emplace(at, held(one.object));
        return false;
    }
    const auto signature = signature_of(one);
    if (signature == one.signature && one.facts->how != treatment::by_asking)
    {
        return true;
    }
    if (auto asked = read_parts(one.object, *one.facts))
    {
        found.released.push_back(std::move(asked));
    }
    const auto is_kept = [this](const edge& old, const object_part& part)
    { return old.kind == part.kind && old.key.ptr() == part.key && value_of(old) == part.value; };
    if (!std::ranges::equal(one.edges, m_parts, is_kept))
    {
        // Only another tuple at the old one's address can have other elements.
        if (PyTuple_Check(one.object) && !has_same_elements(one.edges))
        {
            found.changed_within.emplace(at, held(one.object));
            return false;
        }
        take_changes(at, found);
    }
    one.signature = signature;
    return true;
}

void module_watch::take_changes(number at, findings& found)
{
    auto old = std::exchange(m_nodes[at].edges, {});
    if (!has_same_elements(old))
    {
        report_contents(at, old, found);
    }
    // A part with a key is known by that key, and an element of a list by itself, wherever it has moved.
    const auto name_of = [](part_kind kind, const PyObject* key, const PyObject* value)
    { return reinterpret_cast<std::uintptr_t>(key == nullptr ? value : key) | static_cast<std::uintptr_t>(kind); };
    std::unordered_map<std::uintptr_t, number> positions;
    for (number position = 0; position < old.size(); ++position)
    {
        positions.emplace(name_of(old[position].kind, old[position].key.ptr(), value_of(old[position])), position);
    }
    std::vector<bool> is_matched(old.size());
    std::vector<number> added;
    // A dictionary keeps its order if the old keys come as they were, and before all new ones.
    number least_next = 0;
    auto is_reordered = false;
    auto& edges = m_nodes[at].edges;
    for (const auto& part : m_parts)
    {
        const auto match = positions.find(name_of(part.kind, part.key, part.value));
        if (part.kind == (PyODict_Check(m_nodes[at].object) ? part_kind::referent : part_kind::item))
        {
            const auto position = match == positions.end() ? none : match->second;
            is_reordered = is_reordered || position < least_next;
            least_next = position;
        }
        if (match != positions.end() && value_of(old[match->second]) == part.value)
        {
            is_matched[match->second] = true;
            edges.push_back(old[match->second]);
            continue;
        }
        if (match == positions.end() && part.key != nullptr)
        {
            added.push_back(static_cast<number>(edges.size()));
        }
        found.fresh.emplace_back(at, edges.size());
        edges.push_back({.key = held(part.key), .kept = held(part.value), .kind = part.kind});
    }
    for (number position = 0; position < old.size(); ++position)
    {
        auto& gone = old[position];
        if (!is_matched[position] && gone.key)
        {
            found.changes.append(change_at(at, step_of(gone.kind, gone.key, 0), before_of(gone)));
        }
        if (!is_matched[position] && gone.child != none && m_nodes[gone.child].parent == at)
        {
            m_nodes[gone.child].parent = none;
            m_has_orphans = true;
        }
        // Dropping the last reference could run a destructor, and that could change anything.
        found.released.insert(found.released.end(), {std::move(gone.key), std::move(gone.kept)});
    }
    if (is_reordered)
    {
        found.changes.append(change_at(at, py::make_tuple("order", py::none()), m_unknown));
    }
    for (const auto position : added)
    {
        found.changes.append(change_at(at, step_of(edges[position].kind, edges[position].key, 0), m_absent));
    }
}

bool module_watch::has_same_elements(const std::vector<edge>& old) const
{
    const auto is_element = [](const auto& part) { return part.kind == part_kind::element; };
    const auto is_kept = [this](const edge& before, const object_part& part) { return value_of(before) == part.value; };
    return std::equal(old.begin(), std::ranges::find_if_not(old, is_element), m_parts.begin(),
                      std::ranges::find_if_not(m_parts, is_element), is_kept);
}

void module_watch::report_contents(number at, const std::vector<edge>& old, findings& found) const
{
    py::list before;
    for (auto part = old.begin(); part != old.end() && part->kind == part_kind::element; ++part)
    {
        before.append(py::make_tuple(reinterpret_cast<std::uintptr_t>(value_of(*part)), before_of(*part)));
    }
    found.changes.append(change_at(at, py::make_tuple("contents", py::none()), before));
}

void module_watch::report_changes_within(findings& found)
{
    for (number at = 0; !found.changed_within.empty() && at < m_nodes.size(); ++at)
    {
        auto& owner = m_nodes[at];
        for (number position = 0; position < owner.edges.size(); ++position)
        {
            auto& part = owner.edges[position];
            if (const auto changed = found.changed_within.find(part.child); changed != found.changed_within.end())
            {
                found.changes.append(change_at(at, step_of(part.kind, part.key, position), m_unknown));
                m_nodes[part.child].reached = 0;
                m_nodes[part.child].parent = none;
                m_has_orphans = true;
                part.child = none;
                part.kept = changed->second;
                found.fresh.emplace_back(at, position);
            }
        }
    }
    found.changed_within.clear();
}

py::tuple module_watch::change_at(number at, const py::tuple& step, py::handle before) const
{
    const auto serial = (std::uint64_t{m_nodes[at].generation} << 32U) | at;
    return py::make_tuple(serial, step[0], step[1], before);
}

py::list module_watch::take_captured()
{
    return std::exchange(m_captured, py::list());
}

py::object module_watch::before_of(const edge& part) const
{
    const auto& kept = part.child == none ? part.kept : m_nodes[part.child].kept;
    return kept ? kept : m_unknown;
}

void module_watch::free_unreached(findings& found)
{
    std::erase_if(found.fresh, [this](const auto& fresh) { return m_nodes[fresh.first].reached != m_look; });
    std::vector<node> freed;
    for (number at = 0; at < m_nodes.size(); ++at)
    {
        if (auto& one = m_nodes[at]; one.object != nullptr && one.reached != m_look)
        {
            if (const auto known = m_numbers.find(one.object); known != m_numbers.end() && known->second == at)
            {
                m_numbers.erase(known);
            }
            freed.push_back(std::exchange(one, node()));
            one.generation = freed.back().generation + 1;
            m_free.push_back(at);
        }
    }
}

py::object module_watch::place_at(number at) const
{
    py::list steps;
    for (; m_nodes[at].parent != none; at = m_nodes[at].parent)
    {
        const auto& edges = m_nodes[m_nodes[at].parent].edges;
        const auto part = std::ranges::find(edges, at, &edge::child);
        if (part == edges.end())
        {
            return py::none();
        }
        steps.insert(0, step_of(part->kind, part->key, static_cast<std::size_t>(part - edges.begin())));
    }
    const auto found = std::ranges::find(m_roots, at, &root::at);
    return found == m_roots.end() ? py::object(py::none()) : py::make_tuple(found->name, steps);
}

py::object module_watch::place_of_serial(std::uint64_t serial) const
{
    const auto at = static_cast<number>(serial);
    return m_nodes.at(at).generation == serial >> 32U ? place_at(at) : py::none();
}

py::object module_watch::place_of_address(std::uintptr_t address) const
{
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is only a key.
    const auto known = m_numbers.find(reinterpret_cast<PyObject*>(address));
    return known == m_numbers.end() ? py::none() : place_at(known->second);
}

py::list module_watch::parts_of(py::handle value)
{
    py::list listed;
    if (PyModule_Check(value.ptr()) || is_watchable(value.ptr()))
    {
        const auto asked = read_parts(value.ptr(), facts_of(value.ptr()));
        for (const auto& part : m_parts)
        {
            listed.append(py::make_tuple(step_of(part.kind, held(part.key), listed.size()), held(part.value)));
        }
    }
    return listed;
}

py::list referents_of(py::handle value)
{
    std::vector<object_part> parts;
    object_layout(Py_TYPE(value.ptr())).list_parts(value.ptr(), parts);
    py::list listed;
    for (const auto& part : parts)
    {
        if (part.kind == part_kind::referent)
        {
            listed.append(part.value);
        }
    }
    return listed;
}
} // namespace xdist
