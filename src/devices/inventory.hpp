#pragma once

#include <nlohmann/json.hpp>

#include "devices/gpu.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// A GPU that CUDA would show to a process.
struct visible_gpu
{
    /// The text that selects this GPU in CUDA_VISIBLE_DEVICES.
    std::string selector;
    /// Empty, like the fields after it, where CUDA's order leaves open which GPU an index means.
    std::string uuid;
    std::string name;
    std::uint64_t total_memory = 0;
    std::uint64_t used_memory = 0;
    std::uint64_t own_memory = 0;
    /// Is not sent to other machines.
    std::optional<unsigned> busy = std::nullopt;

    bool is_mig() const { return uuid.starts_with("MIG-"); }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(visible_gpu, selector, uuid, name, total_memory, used_memory, own_memory)

/// The accelerators of one node.
struct inventory
{
    std::vector<visible_gpu> gpus;
    /// The numbers of the TPU chips that are visible.
    strings tpu_chips;
    /// TPU v2 and v3 show each chip as two devices.
    bool tpu_has_two_cores = false;
    /// Whether the user has said how several processes divide the chips.
    bool tpu_bounds_are_set = false;
    /// Why there are no GPUs.
    std::string problem;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(inventory, gpus, tpu_chips, tpu_has_two_cores, tpu_bounds_are_set, problem)

/// Applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER as CUDA does.
inventory visible_gpus(const driver_report& driver, const environment& variables);
void add_tpu_chips(inventory& devices, const environment& variables,
                   const fs::path& pci_devices = "/sys/bus/pci/devices");
inventory discover_devices(const environment& variables);
} // namespace xdist
