#include "plan/launch_plan.hpp"

#include <algorithm>

#include "errors.hpp"

namespace xdist
{
namespace
{
std::vector<visible_gpu> chosen_gpus(const cell_options& options, const inventory& devices)
{
    if (!options.gpus)
    {
        return devices.gpus;
    }
    std::vector<visible_gpu> chosen;
    for (const int index : *options.gpus)
    {
        if (std::cmp_greater_equal(index, devices.gpus.size()))
        {
            const auto there = devices.gpus.empty()
                                   ? fmt::format("no GPU is visible ({})", devices.problem)
                                   : fmt::format("the visible ones are 0 to {}", devices.gpus.size() - 1);
            throw usage_error(fmt::format("gpus= names GPU {}, but {}", index, there));
        }
        chosen.push_back(devices.gpus[static_cast<std::size_t>(index)]);
    }
    return chosen;
}

void check_gpu_count(const cell_options& options, launch_plan& plan, const std::string& why_none)
{
    if (options.init == "nccl" && plan.gpus.empty())
    {
        throw usage_error(
            fmt::format("init=nccl needs a GPU, and there is none ({}); use init=gloo or init=auto", why_none));
    }
    if (plan.gpus.empty() || std::cmp_less_equal(plan.slots, plan.gpus.size()))
    {
        return;
    }
    const auto shortage = fmt::format(
        "{} is more than the {}",
        plan.per_trial == 1 ? fmt::format("nprocs={}", plan.slots)
                            : fmt::format("nprocs={} times per_trial={}", plan.slots / plan.per_trial, plan.per_trial),
        counted(plan.gpus.size(), "GPU"));
    if (options.gpus)
    {
        throw usage_error(shortage + " in gpus=");
    }
    if (options.init == "nccl")
    {
        throw usage_error(shortage + " here, and NCCL needs one for each rank");
    }
    plan.shares_gpus = true;
    plan.notices.push_back(fmt::format("{} here, so {}s share them{}; gpus=none keeps them on the CPU", shortage,
                                       options.noun(),
                                       options.init == "auto" && !plan.is_sweep ? " and init=auto uses gloo" : ""));
}

void warn_of_held_memory(launch_plan& plan)
{
    for (int slot = 0; slot < plan.slots && std::cmp_less(slot, plan.gpus.size()); ++slot)
    {
        const auto& gpu = *plan.gpu_of(slot);
        // A GPU whose use is unknown may be the notebook's too.
        plan.shares_gpus = plan.shares_gpus || gpu.used_memory >= gpu.total_memory / 4;
        if (gpu.total_memory > 0 && gpu.own_memory >= gpu.total_memory / 4)
        {
            plan.notices.push_back(fmt::format(
                "the notebook itself holds {} of the {} on {}. With torch, delete its tensors and call "
                "torch.cuda.empty_cache(). With JAX, restart and set XLA_PYTHON_CLIENT_PREALLOCATE=false first",
                format_bytes(gpu.own_memory), format_bytes(gpu.total_memory), plan.device_of(slot)));
        }
    }
}

int visible_gpu_count(const launch_plan& plan)
{
    const auto all = static_cast<int>(plan.gpus.size());
    return plan.is_sweep || !plan.helper_masks.empty() ? std::min(all, plan.per_trial) : all;
}

std::string gpu_mask(const launch_plan& plan, int slot)
{
    // A process can use only one MIG instance, so each gets its own as device 0.
    if (const auto* own = plan.gpu_of(slot); own != nullptr && own->is_mig())
    {
        return own->selector;
    }
    if (!plan.helper_masks.empty())
    {
        return plan.helper_masks.at(static_cast<std::size_t>(slot));
    }
    strings selectors;
    for (int index = 0; index < visible_gpu_count(plan); ++index)
    {
        selectors.push_back(plan.gpu_of((plan.is_sweep ? slot - (slot % plan.per_trial) : 0) + index)->selector);
    }
    return join(selectors, ",");
}

/// A model's code and attributes name its GPU by index, so that index has to mean the helper's own GPU in a helper.
launch_plan plan_helpers(const cell_options& options, const inventory& devices)
{
    launch_plan plan;
    plan.variables = options.env;
    auto in_turn = chosen_gpus(options, devices);
    const auto own = static_cast<std::size_t>(options.notebook_gpu.value_or(0));
    if (!options.notebook_gpu || own >= devices.gpus.size())
    {
        plan.slots = options.nprocs.value_or(1) - 1;
        return plan;
    }
    std::erase_if(in_turn, [&](const visible_gpu& gpu) { return gpu.selector == devices.gpus[own].selector; });
    in_turn.push_back(devices.gpus[own]);
    plan.slots = options.nprocs.value_or(static_cast<int>(in_turn.size())) - 1;
    plan.shares_gpus = std::cmp_greater_equal(plan.slots, in_turn.size());
    plan.masks_gpus = true;
    for (std::size_t slot = 0; std::cmp_less(slot, plan.slots); ++slot)
    {
        const auto& gpu = plan.gpus.emplace_back(in_turn[slot % in_turn.size()]);
        strings selectors;
        std::ranges::transform(devices.gpus, std::back_inserter(selectors), &visible_gpu::selector);
        std::swap(selectors[own], *std::ranges::find(selectors, gpu.selector));
        plan.helper_masks.push_back(join(selectors, ","));
    }
    return plan;
}
} // namespace

const visible_gpu* launch_plan::gpu_of(int slot) const
{
    return gpus.empty() ? nullptr : &gpus[static_cast<std::size_t>(slot) % gpus.size()];
}

std::string launch_plan::device_of(int slot) const
{
    const auto* gpu = gpu_of(slot);
    if (gpu == nullptr)
    {
        return on_tpu ? fmt::format("TPU {}", slot) : "CPU";
    }
    const auto id = fmt::format("GPU {}", gpu->selector.substr(0, 12));
    return gpu->name.empty() ? id : fmt::format("{} ({})", id, gpu->name);
}

strings launch_plan::gpus_in_use() const
{
    strings used;
    for (std::size_t slot = 0; slot < gpus.size() && std::cmp_less(slot, slots); ++slot)
    {
        used.push_back(gpus[slot].uuid.empty() ? gpus[slot].selector : gpus[slot].uuid);
    }
    return used;
}

launch_plan make_plan(const cell_options& options, const inventory& devices)
{
    if (!options.split.empty())
    {
        return plan_helpers(options, devices);
    }
    launch_plan plan;
    plan.gpus = chosen_gpus(options, devices);
    plan.is_sweep = options.is_sweep();
    plan.is_group = !options.group.empty();
    plan.most_restarts = options.restarts;
    plan.on_tpu = !devices.tpu_chips.empty() && !options.gpus;
    plan.masks_gpus =
        options.gpus || (plan.is_sweep && !plan.gpus.empty()) || std::ranges::any_of(plan.gpus, &visible_gpu::is_mig);
    plan.variables = options.env;
    plan.per_trial = options.per_trial;
    const auto accelerators = static_cast<int>(plan.on_tpu ? devices.tpu_chips.size() : plan.gpus.size());
    plan.slots = options.nprocs.value_or(accelerators / plan.per_trial) * plan.per_trial;
    if (plan.per_trial > 1 && (plan.on_tpu || (plan.slots == 0 && accelerators > 0)))
    {
        throw usage_error(plan.on_tpu ? "per_trial= does not work on TPUs"
                                      : fmt::format("per_trial={} is more than the {} here", plan.per_trial,
                                                    counted(plan.gpus.size(), "GPU")));
    }
    const auto why_none = options.gpus ? "gpus=none" : devices.problem;
    if (plan.slots == 0)
    {
        throw usage_error(fmt::format(
            "nprocs=auto is one rank per GPU or TPU chip, and there is none ({}); give a number, as in nprocs=2",
            why_none));
    }
    if (plan.on_tpu)
    {
        plan.tpus = plan_tpus(options, devices, plan.slots);
    }
    check_gpu_count(options, plan, why_none);
    warn_of_held_memory(plan);
    return plan;
}

void check_indices(const cell_options& options, int count)
{
    for (const auto& [name, indices] : {std::pair("show", options.show), std::pair("ranks", options.ranks)})
    {
        for (const int index : indices.value_or(std::vector<int>()))
        {
            if (index >= count || index < -count)
            {
                throw usage_error(
                    fmt::format("{}= names {} {}, but the last is {}", name, options.noun(), index, count - 1));
            }
        }
    }
}

bool is_among(const std::optional<std::vector<int>>& indices, int index, int count)
{
    return !indices || std::ranges::any_of(*indices, [&](int one) { return one == index || one == index - count; });
}

environment rank_variables(const launch_plan& plan, const placement& place, const environment& inherited)
{
    const int local_size = plan.is_sweep ? plan.per_trial : plan.slots;
    const int local_rank = place.slot % local_size;
    const auto rank = std::to_string((place.node * local_size) + local_rank);
    const auto world_size = std::to_string(place.nodes * local_size);
    environment variables{
        {"RANK", rank},
        {"LOCAL_RANK", std::to_string(local_rank)},
        {"WORLD_SIZE", world_size},
        {"LOCAL_WORLD_SIZE", std::to_string(local_size)},
        {"GROUP_RANK", std::to_string(place.node)},
        {"GROUP_WORLD_SIZE", std::to_string(place.nodes)},
        {"ROLE_NAME", "default"},
        {"ROLE_RANK", rank},
        {"ROLE_WORLD_SIZE", world_size},
        {"MASTER_ADDR", place.master_address},
        {"MASTER_PORT", std::to_string(place.master_port)},
        {"TORCHELASTIC_RUN_ID", place.run_id},
        {"TORCHELASTIC_RESTART_COUNT", std::to_string(place.restart_count)},
        {"TORCHELASTIC_MAX_RESTARTS", std::to_string(plan.most_restarts)},
        // True would make every rank wait for a store that only torchrun hosts.
        {"TORCHELASTIC_USE_AGENT_STORE", "False"},
        {"XEUS_DISTRIBUTED_SECOND_PORT", std::to_string(place.second_port)},
        {"XEUS_DISTRIBUTED_HAS_MIG", std::ranges::any_of(plan.gpus, &visible_gpu::is_mig) ? "1" : ""},
        {"XEUS_DISTRIBUTED_GPUS", std::to_string(visible_gpu_count(plan))},
    };
    const auto set_default = [&](const char* name, const char* value)
    {
        if (!inherited.contains(name))
        {
            variables[name] = value;
        }
    };
    // NCCL's watchdog ends the process on an error, which would cost a group its variables.
    set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", plan.is_group ? "0" : "1");
    if (plan.is_group)
    {
        // The monitoring thread would also end the process, minutes after a collective that a failed peer never joined.
        set_default("TORCH_NCCL_ENABLE_MONITORING", "0");
        // A rank that is still connecting inside its first collective cannot be freed from another thread.
        set_default("NCCL_RUNTIME_CONNECT", "0");
    }
    if (!inherited.contains("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    {
        // torch's flight recorder tells which collective each rank is in. Its buffer is read whole, so it is short.
        set_default("TORCH_FR_BUFFER_SIZE", "128");
    }
    if (plan.shares_gpus)
    {
        // JAX would ask for three quarters of the GPU at once.
        set_default("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
    }
    variables.merge(tpu_variables(plan.tpus, place.slot, place.tpu_ports));
    if (plan.slots > 1)
    {
        set_default("OMP_NUM_THREADS", "1");
    }
    if (place.nodes == 1)
    {
        // One node needs no port that other machines can reach.
        set_default("GLOO_SOCKET_IFNAME", "lo");
        set_default("NCCL_SOCKET_IFNAME", "lo");
    }
    else if (!place.interface.empty())
    {
        // gloo would take the address of the machine's name, which on many systems is a loopback address.
        set_default("GLOO_SOCKET_IFNAME", place.interface.c_str());
    }
    for (const auto& [name, value] : plan.variables)
    {
        variables[name] = value;
    }
    if (plan.masks_gpus)
    {
        variables["CUDA_VISIBLE_DEVICES"] = gpu_mask(plan, place.slot);
    }
    return variables;
}
} // namespace xdist
