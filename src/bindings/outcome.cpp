#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "supervisor/cell/verdict.hpp"
#include "text/utf8.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
std::optional<int> unless(int absent, int value)
{
    return value == absent ? std::nullopt : std::optional(value);
}

std::optional<failure_report> error_of(const cell_outcome& cell)
{
    return cell.result.how == verdict::ending::ok ? std::nullopt : std::optional(cell.result.report);
}
} // namespace

/// Every property gives a copy, so that holding a task or an error keeps no parcel's memory.
void bind_outcome(py::module_& module)
{
    py::class_<failure_report>(module, "Failure")
        .def_property_readonly("headline", [](const failure_report& one) { return valid_utf8(one.headline); })
        .def_property_readonly("details", [](const failure_report& one) { return valid_utf8(one.details); })
        .def_property_readonly("rank", [](const failure_report& one) { return unless(-1, one.rank); })
        .def_property_readonly("exit_code", [](const failure_report& one) { return one.cause.exit_code; })
        .def_property_readonly("signal", [](const failure_report& one) { return unless(0, one.cause.signal); })
        .def_property_readonly("remote_traceback",
                               [](const failure_report& one) { return valid_utf8(one.cause.traceback); });
    py::class_<task_outcome>(module, "Task")
        .def_readonly("pid", &task_outcome::pid)
        .def_property_readonly("state", [](const task_outcome& one) { return one.state_name(); })
        .def_property_readonly("duration", [](const task_outcome& one) { return one.seconds(clock::now()); })
        .def_property_readonly("notes", [](const task_outcome& one) { return py::bytes(one.notes.view()); })
        .def_property_readonly("error", [](const task_outcome& one) { return one.own_error; });
    py::class_<parcel>(module, "Returned")
        .def_readonly("is_save", &parcel::is_save)
        .def_readonly("attempt", &parcel::attempt)
        .def_readonly("task", &parcel::task)
        .def_property_readonly("data", [](const parcel& one) { return one.data; });
    py::class_<cell_outcome>(module, "Outcome")
        .def_property_readonly("was_interrupted",
                               [](const cell_outcome& cell) { return cell.result.how == verdict::ending::interrupted; })
        .def_property_readonly("error", error_of)
        .def_property_readonly("tasks", [](const cell_outcome& cell) { return cell.tasks; })
        .def_property_readonly("parcels", [](const cell_outcome& cell) { return cell.results.all(); })
        .def_readonly("last_attempt", &cell_outcome::last_attempt)
        .def_readonly("was_cut_off", &cell_outcome::was_cut_off)
        .def_readonly("had_work_to_lose", &cell_outcome::had_work_to_lose)
        .def_readonly("is_whole", &cell_outcome::is_whole);
}
} // namespace xdist
