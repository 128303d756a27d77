#include "session/status.hpp"

#include "platform/memory.hpp"

namespace xdist
{
std::string describe_job(const std::string& title, const supervisor& job)
{
    const auto& nodes = job.nodes();
    auto text = concat(title, ": ", counted(static_cast<std::size_t>(nodes.slot_count()), "rank"), '\n');
    for (const auto& [id, one] : job.processes().all())
    {
        const auto memory = nodes.is_remote() ? one.memory : resident_memory(one.pid);
        const auto host = nodes.host_of(one.slot);
        text += concat("  rank ", one.slot, "  pid ", one.pid, host.empty() ? "" : " on ", host, "  ",
                       nodes.device_of(one.slot));
        text += memory > 0 ? "  " + format_bytes(memory) : "";
        if (job.options().group.empty())
        {
            text += one.imported ? "  ready" : "  importing";
        }
        text += '\n';
    }
    return text;
}

std::string describe_gpus(const inventory& devices)
{
    if (!devices.tpu_chips.empty())
    {
        return counted(devices.tpu_chips.size(), "TPU chip") + '\n';
    }
    if (devices.gpus.empty())
    {
        return concat("No GPU: ", devices.problem, '\n');
    }
    std::string text;
    for (std::size_t index = 0; index < devices.gpus.size(); ++index)
    {
        const auto& gpu = devices.gpus[index];
        text += concat("GPU ", index, ": ",
                       gpu.uuid.empty() ? "set CUDA_DEVICE_ORDER=PCI_BUS_ID to see which, as the models differ"
                                        : concat(gpu.name, ", ", format_bytes(gpu.used_memory), " of ",
                                                 format_bytes(gpu.total_memory), " in use"));
        text += gpu.own_memory > 0 ? concat(", ", format_bytes(gpu.own_memory), " of it by the notebook\n") : "\n";
    }
    return text;
}
} // namespace xdist
