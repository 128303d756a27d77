#include <csignal>
#include <cstdio>
#include <mutex>

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "devices/gpu.hpp"
#include "errors.hpp"
#include "limits.hpp"
#include "options/command.hpp"
#include "options/home.hpp"
#include "options/option_table.hpp"
#include "options/words.hpp"
#include "platform/interrupt_reminder.hpp"
#include "platform/signals.hpp"
#include "platform/termination.hpp"
#include "templates/file_versions.hpp"
#include "text/printable.hpp"

PYBIND11_MODULE(_core, module)
{
    using namespace xdist;
    module.doc() = "The C++ core of xeus-distributed. Not a public interface.";
    pybind11::register_local_exception<usage_error>(module, "Refusal");
    bind_shared_memory(module);
    bind_outcome(module);
    bind_session(module);
    bind_jobs(module);
    bind_catalogue(module);
    bind_object_graph(module);
    bind_saves(module);
    bind_line_writer(module);
    bind_module_state(module);
    bind_own_modules(module);
    bind_read_log(module);
    bind_twister(module);
    bind_set_table(module);
    bind_splitting(module);
    bind_shallow_watch(module);
    bind_code_paths(module);
    // A context manager in Python could be interrupted as it leaves, and the collector would stay off.
    struct collection_pause
    {
    };
    pybind11::class_<collection_pause>(module, "CollectionPause")
        .def(pybind11::init<>())
        .def("__enter__", [](const collection_pause&) { PyGC_Disable(); })
        .def("__exit__", [](const collection_pause&, const pybind11::args&) { PyGC_Enable(); });
    pybind11::enum_<field_use>(module, "FieldUse")
        .value("VALUE", field_use::value)
        .value("LIST", field_use::list)
        .value("WORDS", field_use::words)
        .value("ARGUMENT", field_use::argument)
        .value("ASSIGNMENT", field_use::assignment)
        .value("EXPRESSION", field_use::expression);

    module.attr("MODULES_LIMIT") = limits::modules;
    module.attr("MODULE_FILES_LIMIT") = limits::module_files;
    module.attr("VERSION") = XDIST_VERSION;
    module.attr("STACK_SIGNAL") = stack_signal;
    module.attr("INNER_INTERRUPT_SIGNAL") = inner_interrupt_signal;
    module.attr("CELL_LIMIT") = limits::cell;
    module.attr("MESSAGE_LIMIT") = limits::message;
    module.attr("SWEEP_LIMIT") = limits::sweep_items;
    module.def("option_names", option_names);
    module.def("option_help", option_help);
    module.def("reads_as_options", reads_as_options);
    module.def("text_with_home", [](const std::string& text) { return pybind11::bytes(text_with_home(text)); });
    module.def(
        "printable", [](const pybind11::str& text, bool keep_colours)
        { return printable(text.attr("encode")("utf-8", "replace").cast<std::string>(), keep_colours); },
        pybind11::arg("text"), pybind11::arg("keep_colours") = false);
    module.def("nearest", nearest);
    module.def("format_bytes", format_bytes);
    // No default applies, and nothing in the line is filled in.
    module.def("options_alone",
               [](std::string_view line)
               {
                   return resolve_options(
                       {}, parse_settings(line, [](const std::string& text, field_use /*use*/) { return text; }));
               });
    module.def("command_names", command_names);
    module.def("parse_command",
               [](std::string_view line, const expander& expand)
               {
                   const auto [name, options, words] = parse_command(line, expand);
                   return std::tuple(name, options, words);
               });
    module.def("version_of_files", version_of_files);
    module.def("has_started_cuda", has_started_cuda);
    module.def("holds_cuda_context", holds_cuda_context);
    module.def("remind_of_interrupts", remind_of_interrupts);
    module.def("remind_of_signal",
               []
               {
                   remind_of_signal();
                   // The main thread makes pending calls just after it has run the handlers that are due.
                   Py_AddPendingCall(
                       [](void* /*nothing*/)
                       {
                           interrupt_taken();
                           return 0;
                       },
                       nullptr);
               });
    module.def("interrupt_taken", interrupt_taken);
    // `write_whole` lets no interrupt be raised halfway through, and no other thread's bytes come between.
    module.def("write_whole",
               [](int fd, std::string_view bytes)
               {
                   static std::mutex writing;
                   const pybind11::gil_scoped_release other_threads_go_on;
                   const std::scoped_lock held(writing);
                   write_all(fd, bytes, "cannot reach the agent");
               });
    module.def("catch_termination", catch_termination);
    module.def("obey_termination_from", obey_termination_from);
    module.def("was_terminated", was_terminated);
    module.def("die_of", die_of);
    module.def("die_with_parent", [] { signal_when_parent_ends(SIGKILL); });
    module.def("flush_c_streams", [] { return std::fflush(nullptr) == 0; });
}
