#include "session/status.hpp"

#include "platform/memory.hpp"

namespace xdist
{
std::string describe_job(const std::string& title, const supervisor& job)
{
    const auto& nodes = job.nodes();
    auto text = fmt::format("{}: {}\n", title, counted(static_cast<std::size_t>(nodes.slot_count()), "rank"));
    for (const auto& [id, one] : job.processes().all())
    {
        const auto memory = nodes.is_remote() ? one.memory : resident_memory(one.pid);
        const auto host = nodes.host_of(one.slot);
        text += fmt::format("  rank {}  pid {}{}{}  {}", one.slot, one.pid, host.empty() ? "" : " on ", host,
                            nodes.device_of(one.slot));
        text += memory > 0 ? "  " + format_bytes(memory) : "";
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
        return fmt::format("No GPU: {}\n", devices.problem);
    }
    std::string text;
    for (std::size_t index = 0; index < devices.gpus.size(); ++index)
    {
        const auto& gpu = devices.gpus[index];
        text +=
            fmt::format("GPU {}: {}", index,
                        gpu.uuid.empty() ? "set CUDA_DEVICE_ORDER=PCI_BUS_ID to see which, as the models differ"
                                         : fmt::format("{}, {} of {} in use", gpu.name, format_bytes(gpu.used_memory),
                                                       format_bytes(gpu.total_memory)));
        text += gpu.own_memory > 0 ? fmt::format(", {} of it by the notebook\n", format_bytes(gpu.own_memory)) : "\n";
    }
    return text;
}
} // namespace xdist
