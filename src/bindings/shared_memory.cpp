#include "platform/shared_memory.hpp"

#include <bit>

#include "bindings/bindings.hpp"
#include "platform/unchanged_memory.hpp"

namespace py = pybind11;

namespace xdist
{
void bind_shared_memory(py::module_& module)
{
    py::class_<memory_file, std::shared_ptr<memory_file>>(module, "MemoryFile")
        .def(py::init<>())
        .def("append", [](memory_file& file, const py::buffer& source)
             { with_bytes(source, [&](std::string_view bytes) { file.append(bytes); }); })
        .def("seal", &memory_file::seal)
        .def_property_readonly("path", &memory_file::path)
        .def_property_readonly("size", &memory_file::size);
    py::class_<mapping, std::shared_ptr<mapping>>(module, "Mapping", py::buffer_protocol())
        .def(py::init<std::string>())
        .def_property_readonly("address",
                               [](const mapping& mapped) { return std::bit_cast<std::uintptr_t>(mapped.data()); })
        .def(
            "is_unchanged", [](const mapping& used, const mapping& original, std::size_t offset, std::size_t size)
            { return is_unchanged(used.view().substr(offset, size), original.view().substr(offset, size)); },
            unlocked())
        .def_buffer(
            [](const mapping& mapped)
            {
                return py::buffer_info(reinterpret_cast<std::uint8_t*>(mapped.data()),
                                       static_cast<py::ssize_t>(mapped.size()), false);
            });
    module.def("require_memory", require_memory);
    // `read_memory` and `write_memory` serve small tensors, where ctypes takes several times as long as the copy.
    module.def("read_memory", [](std::uintptr_t address, std::size_t size)
               { return py::bytes(std::bit_cast<const char*>(address), size); });
    module.def("write_memory",
               [](std::uintptr_t address, std::size_t size, std::string_view bytes)
               {
                   if (bytes.size() != size)
                   {
                       throw py::value_error("the data does not fit its tensor");
                   }
                   bytes.copy(std::bit_cast<char*>(address), size);
               });
    module.def(
        "sum_of_words", [](std::uintptr_t address, std::size_t size)
        { return sum_of_words({std::bit_cast<const char*>(address), size}); }, unlocked());
    module.def("hash_bytes",
               [](const py::buffer& source) { return with_bytes(source, std::hash<std::string_view>()); });
}
} // namespace xdist
