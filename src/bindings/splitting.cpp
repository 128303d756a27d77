#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "job/preparation.hpp"
#include "session/notebook_host.hpp"
#include "session/session.hpp"

namespace py = pybind11;

namespace xdist
{
void bind_splitting(py::module_& module)
{
    py::class_<notebook_host, std::shared_ptr<notebook_host>>(module, "NotebookHost")
        .def(py::init<cell_request>())
        .def("start",
             [](const std::shared_ptr<notebook_host>& host, session& of_kernel, bool can_clear)
             {
                 auto cell = of_kernel.follow(host, host->request(), {.notices = "", .can_clear = can_clear});
                 host->begin();
                 return cell;
             })
        .def("show_life", &notebook_host::show_life)
        .def("report", &notebook_host::report)
        .def("end", &notebook_host::end);
    // The number of helpers, and whether each has a GPU to itself.
    module.def("plan_helpers",
               [](const cell_options& options, const environment& variables)
               {
                   const auto plan = plan_here(options, variables);
                   return std::pair(plan.slots, !plan.gpus.empty() && !plan.shares_gpus);
               });
}
} // namespace xdist
