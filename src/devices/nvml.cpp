#include "devices/gpu.hpp"

#ifdef XDIST_WITH_NVML
#include <array>

#include <nvml.h>

#include "platform/library.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
class nvml
{
public:
    explicit nvml(const library& loaded) : m_library(loaded) {}

    driver_report report() const
    {
        check(XDIST_SYMBOL(m_library, nvmlInit_v2)());
        driver_report result;
        text_buffer version{};
        check(XDIST_SYMBOL(m_library, nvmlSystemGetDriverVersion)(version.data(), version.size()));
        result.version = version.data();
        unsigned count = 0;
        check(XDIST_SYMBOL(m_library, nvmlDeviceGetCount_v2)(&count));
        for (unsigned index = 0; index < count; ++index)
        {
            nvmlDevice_t device = nullptr;
            // The count includes GPUs that this user may not open. CUDA leaves those out too.
            const auto status = XDIST_SYMBOL(m_library, nvmlDeviceGetHandleByIndex_v2)(index, &device);
            if (status != NVML_SUCCESS)
            {
                result.problem = fmt::format("GPU {}: {}", index, describe(status));
                continue;
            }
            result.gpus.push_back(read_device(device));
            read_instances(device, result.gpus.back());
        }
        return result;
    }

private:
    using text_buffer = std::array<char, NVML_DEVICE_NAME_V2_BUFFER_SIZE>;

    std::string describe(nvmlReturn_t status) const { return XDIST_SYMBOL(m_library, nvmlErrorString)(status); }

    void check(nvmlReturn_t status) const
    {
        if (status != NVML_SUCCESS)
        {
            throw std::runtime_error(describe(status));
        }
    }

    physical_gpu read_device(nvmlDevice_t device) const
    {
        physical_gpu gpu;
        text_buffer text{};
        check(XDIST_SYMBOL(m_library, nvmlDeviceGetUUID)(device, text.data(), text.size()));
        gpu.uuid = text.data();
        if (XDIST_SYMBOL(m_library, nvmlDeviceGetName)(device, text.data(), text.size()) == NVML_SUCCESS)
        {
            gpu.name = text.data();
        }
        // Unified-memory and partitioned GPUs refuse the memory queries, and are usable all the same.
        nvmlMemory_t memory{};
        if (XDIST_SYMBOL(m_library, nvmlDeviceGetMemoryInfo)(device, &memory) == NVML_SUCCESS)
        {
            gpu.total_memory = memory.total;
            gpu.used_memory = memory.used;
        }
        // Newer drivers can tell what is in use from what they reserve for themselves.
        nvmlMemory_v2_t exact{};
        exact.version = nvmlMemory_v2;
        if (auto* ask = m_library.find<decltype(nvmlDeviceGetMemoryInfo_v2)>("nvmlDeviceGetMemoryInfo_v2");
            ask != nullptr && ask(device, &exact) == NVML_SUCCESS)
        {
            gpu.used_memory = exact.used;
        }
        nvmlUtilization_t rates{};
        if (auto* ask = m_library.find<decltype(nvmlDeviceGetUtilizationRates)>("nvmlDeviceGetUtilizationRates");
            ask != nullptr && ask(device, &rates) == NVML_SUCCESS)
        {
            gpu.busy = rates.gpu;
        }
        std::vector<nvmlProcessInfo_t> processes(256);
        auto count = static_cast<unsigned>(processes.size());
        auto* list = m_library.find<decltype(nvmlDeviceGetComputeRunningProcesses_v3)>(
            "nvmlDeviceGetComputeRunningProcesses_v3");
        processes.resize(list != nullptr && list(device, &count, processes.data()) == NVML_SUCCESS ? count : 0);
        for (const auto& process : processes)
        {
            if (process.usedGpuMemory <= gpu.total_memory)
            {
                gpu.memory_by_process[static_cast<pid_t>(process.pid)] = process.usedGpuMemory;
            }
        }
        return gpu;
    }

    void read_instances(nvmlDevice_t device, physical_gpu& gpu) const
    {
        unsigned mode = 0;
        unsigned pending = 0;
        auto* get_mode = m_library.find<decltype(nvmlDeviceGetMigMode)>("nvmlDeviceGetMigMode");
        gpu.is_partitioned =
            get_mode != nullptr && get_mode(device, &mode, &pending) == NVML_SUCCESS && mode == NVML_DEVICE_MIG_ENABLE;
        unsigned slots = 0;
        if (gpu.is_partitioned)
        {
            check(XDIST_SYMBOL(m_library, nvmlDeviceGetMaxMigDeviceCount)(device, &slots));
        }
        for (unsigned slot = 0; slot < slots; ++slot)
        {
            nvmlDevice_t instance = nullptr;
            if (XDIST_SYMBOL(m_library, nvmlDeviceGetMigDeviceHandleByIndex)(device, slot, &instance) == NVML_SUCCESS)
            {
                gpu.instances.push_back(read_device(instance));
            }
        }
    }

    const library& m_library;
};

driver_report no_gpus(const std::string& why)
{
    return {.gpus = {}, .version = "", .problem = why};
}
} // namespace

driver_report query_driver()
{
    static const library loaded{"libnvidia-ml.so.1"};
    if (!loaded)
    {
        return no_gpus("no NVIDIA driver is installed");
    }
    // NVML is left initialised: the first call takes up to seconds, and later ones only count references.
    try
    {
        return nvml(loaded).report();
    }
    catch (const std::runtime_error& error)
    {
        return no_gpus(fmt::format("the NVIDIA driver failed: {}", error.what()));
    }
}
} // namespace xdist
#else
xdist::driver_report xdist::query_driver()
{
    return {.gpus = {}, .version = "", .problem = "this build was made without NVML's header"};
}
#endif
