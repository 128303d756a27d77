#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

namespace xdist
{
/// A GPU or a MIG instance, as the driver reports it.
struct physical_gpu
{
    std::string uuid;
    std::string name;
    std::uint64_t total_memory = 0;
    std::uint64_t used_memory = 0;
    std::map<pid_t, std::uint64_t> memory_by_process;
    /// The part of the last moments in which a kernel ran, in percent. Partitioned GPUs do not tell.
    std::optional<unsigned> busy;
    bool is_partitioned = false;
    std::vector<physical_gpu> instances;
};

struct driver_report
{
    /// In NVML's order, which is that of the PCI bus.
    std::vector<physical_gpu> gpus;
    std::string version;
    /// Why there are no GPUs, or fewer than the machine has.
    std::string problem;
};

/// Asks NVML, which creates no CUDA context. Never throws for a missing or broken driver.
driver_report query_driver();
/// Whether this process has called `cuInit`, after which its forks cannot use CUDA.
bool has_started_cuda();
/// Whether this process has a CUDA context, found without creating a context.
bool holds_cuda_context();
} // namespace xdist
