// Reads and restores where a Python set keeps its items.
//
// A set's order follows from the size of its table and from all that was ever added and removed. Equal items alone
// would give another order, now and after later changes.
#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// CPython gives this hash to the slot of a removed item, and to no object.
constexpr Py_hash_t removed = -1;

/// A layout is a row of these. Its first holds the table's size and the place from which `pop` searches.
struct place
{
    Py_ssize_t slot;
    Py_hash_t hash;
};

PySetObject& as_set(const py::anyset& set)
{
    return *reinterpret_cast<PySetObject*>(set.ptr());
}

std::span<setentry> table_of(const PySetObject& set)
{
    return {set.table, static_cast<std::size_t>(set.mask) + 1};
}

/// Python 3.13 no longer declares the object that marks a removed item.
PyObject* mark_of_removed()
{
    const py::set set(py::make_tuple(0));
    set.attr("remove")(0);
    return as_set(set).table[0].key;
}

py::bytes layout_of(const py::anyset& items)
{
    const auto& set = as_set(items);
    std::vector<place> places{{.slot = set.mask + 1, .hash = set.finger}};
    for (const auto& entry : table_of(set))
    {
        if (entry.key != nullptr)
        {
            places.push_back({.slot = &entry - set.table, .hash = entry.hash});
        }
    }
    return {reinterpret_cast<const char*>(places.data()), places.size() * sizeof(place)};
}

/// Leaves the set as it is if its items have other hashes, as texts have in another process.
void lay_out(const py::anyset& items, const py::bytes& layout)
{
    const std::string_view bytes = layout;
    std::vector<place> row(std::max<std::size_t>(bytes.size() / sizeof(place), 1));
    std::memcpy(row.data(), bytes.data(), bytes.size() / sizeof(place) * sizeof(place));
    const auto [size, finger] = row.front();
    const auto places = std::span(row).subspan(1);
    const bool is_in_order = std::ranges::adjacent_find(places, std::greater_equal{}, &place::slot) == places.end();
    if (size < PySet_MINSIZE || !std::has_single_bit(static_cast<std::size_t>(size)) || std::ssize(places) >= size ||
        !is_in_order || (!places.empty() && (places.front().slot < 0 || places.back().slot >= size)))
    {
        throw py::value_error("this is no layout of a set");
    }
    PyObject* const mark = mark_of_removed();
    auto& set = as_set(items);
    std::vector<setentry> entries;
    std::ranges::copy_if(table_of(set), std::back_inserter(entries),
                         [](const setentry& entry) { return entry.key != nullptr && entry.hash != removed; });
    const auto count_of_removed = static_cast<std::size_t>(std::ranges::count(places, removed, &place::hash));
    entries.insert(entries.end(), count_of_removed, {.key = mark, .hash = removed});
    std::ranges::stable_sort(entries, {}, &setentry::hash);
    std::ranges::stable_sort(places, {}, &place::hash);
    if (!std::ranges::equal(entries, places, {}, &setentry::hash, &place::hash))
    {
        return;
    }
    auto* const table = static_cast<setentry*>(PyMem_Calloc(static_cast<std::size_t>(size), sizeof(setentry)));
    if (table == nullptr)
    {
        throw std::bad_alloc();
    }
    for (std::size_t at = 0; at < places.size(); ++at)
    {
        table[places[at].slot] = entries[at];
    }
    if (set.table != static_cast<setentry*>(set.smalltable))
    {
        PyMem_Free(set.table);
    }
    set.table = table;
    set.mask = size - 1;
    set.fill = std::ssize(places);
    set.finger = finger;
}
} // namespace

void bind_set_table(py::module_& module)
{
    module.def("layout_of_set", layout_of);
    module.def("lay_out_set", lay_out);
}
} // namespace xdist
