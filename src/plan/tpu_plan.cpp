#include "plan/tpu_plan.hpp"

#include <algorithm>
#include <array>

#include "errors.hpp"

namespace xdist
{
namespace
{
struct layout
{
    int chips;
    int processes;
    const char* process_bounds;
    const char* chips_per_process_bounds;
};

// The divisions of one host that JAX's own multi-process tests use.
constexpr std::array layouts{
    layout{.chips = 4, .processes = 2, .process_bounds = "2,1,1", .chips_per_process_bounds = "1,2,1"},
    layout{.chips = 4, .processes = 4, .process_bounds = "2,2,1", .chips_per_process_bounds = "1,1,1"},
    layout{.chips = 8, .processes = 2, .process_bounds = "1,2,1", .chips_per_process_bounds = "2,2,1"},
    layout{.chips = 8, .processes = 8, .process_bounds = "4,2,1", .chips_per_process_bounds = "1,1,1"}};

tpu_plan plan_for_jax(const strings& chips, int slots)
{
    strings choices{"1"};
    for (const auto& one : layouts)
    {
        if (std::cmp_not_equal(one.chips, chips.size()))
        {
            continue;
        }
        choices.push_back(std::to_string(one.processes));
        if (one.processes != slots)
        {
            continue;
        }
        tpu_plan plan{.chips = {},
                      .process_bounds = one.process_bounds,
                      .chips_per_process_bounds = one.chips_per_process_bounds};
        const int each = one.chips / slots;
        for (auto first = chips.begin(); first != chips.end(); first += each)
        {
            plan.chips.push_back(join({first, first + each}, ","));
        }
        return plan;
    }
    throw usage_error(fmt::format("JAX cannot divide {} among nprocs={}; use {}", counted(chips.size(), "TPU chip"),
                                  slots, join(choices, " or ")));
}

void check_for_xla(const inventory& devices, int slots)
{
    if (devices.tpu_has_two_cores)
    {
        throw usage_error("on TPU v2 and v3, torch_xla needs two threads in each process, which only its own launcher "
                          "starts; use nprocs=1 without init=, and call torch_xla.launch in the cell");
    }
    if (std::cmp_not_equal(slots, devices.tpu_chips.size()) && !devices.tpu_bounds_are_set)
    {
        throw usage_error(fmt::format("torch_xla uses all {} TPU chips of the host, so nprocs={} would wait for the "
                                      "others; use nprocs=auto or 1, or set TPU_PROCESS_BOUNDS",
                                      devices.tpu_chips.size(), slots));
    }
}
} // namespace

tpu_plan plan_tpus(const cell_options& options, const inventory& devices, int slots)
{
    const auto& chips = devices.tpu_chips;
    if (options.is_sweep())
    {
        // More trials than chips can only be meant for the CPU, since a chip serves one process at a time.
        if (std::cmp_less_equal(slots, chips.size()))
        {
            return {.chips = chips, .process_bounds = "1,1,1", .chips_per_process_bounds = "1,1,1"};
        }
        if (options.init == "xla" || options.init == "jax")
        {
            throw usage_error(fmt::format("nprocs={} is more than the {} here, and trials cannot share one", slots,
                                          counted(chips.size(), "TPU chip")));
        }
    }
    else if (slots > 1 && options.init == "xla")
    {
        check_for_xla(devices, slots);
    }
    else if (slots > 1 && options.init == "jax")
    {
        if (options.nodes.value_or(1) > 1)
        {
            throw usage_error("on several TPU hosts, JAX runs one process a host; use nprocs=1");
        }
        return plan_for_jax(chips, slots);
    }
    return {};
}

environment tpu_variables(const tpu_plan& plan, int slot, const std::vector<int>& ports)
{
    if (plan.chips.empty())
    {
        return {};
    }
    const auto own = static_cast<std::size_t>(slot);
    const bool is_alone = plan.process_bounds == "1,1,1";
    strings addresses;
    for (const int port : is_alone ? std::vector{ports.at(own)} : ports)
    {
        addresses.push_back(fmt::format("localhost:{}", port));
    }
    return {{"TPU_VISIBLE_CHIPS", plan.chips.at(own)},
            {"TPU_PROCESS_BOUNDS", plan.process_bounds},
            {"TPU_CHIPS_PER_PROCESS_BOUNDS", plan.chips_per_process_bounds},
            {"TPU_PROCESS_ADDRESSES", join(addresses, ",")},
            {"TPU_PROCESS_PORT", std::to_string(ports.at(own))},
            {"CLOUD_TPU_TASK_ID", std::to_string(is_alone ? 0 : slot)},
            {"ALLOW_MULTIPLE_LIBTPU_LOAD", "1"}};
}
} // namespace xdist
