#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "devices/device_watch.hpp"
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
    py::class_<device_watch>(module, "GpuWatch")
        .def(py::init())
        .def("latest",
             [](device_watch& watch, const environment& variables)
             {
                 py::list samples;
                 for (const auto& gpu : watch.latest(variables).gpus)
                 {
                     samples.append(py::make_tuple(gpu.selector, gpu.used_memory, gpu.total_memory, gpu.busy));
                 }
                 return samples;
             });
    // The number of helpers, whether each has a GPU to itself, and their GPUs.
    module.def("plan_helpers",
               [](const cell_options& options, const environment& variables)
               {
                   const auto plan = plan_here(options, variables);
                   strings selectors;
                   std::ranges::transform(plan.gpus, std::back_inserter(selectors), &visible_gpu::selector);
                   return std::tuple(plan.slots, !plan.gpus.empty() && !plan.shares_gpus, selectors);
               });
}
} // namespace xdist
