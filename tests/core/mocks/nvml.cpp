// MOCK_GPUS has a letter for each GPU: 'a' and 'b' are two models, 'm' is split into two MIG instances,
// 'x' may not be opened, and 'h' is half held by the calling process. "broken" is a driver error.
#include <array>

#include <nvml.h>
#include <unistd.h>

#include "setting.hpp"

struct nvmlDevice_st
{
    unsigned index;
    int instance;
};

namespace
{
constexpr unsigned long long total_memory = 16ULL << 30U;

char kind_of(nvmlDevice_t device)
{
    return setting("MOCK_GPUS").at(device->index);
}

nvmlDevice_t handle(unsigned index, int instance)
{
    static std::array<nvmlDevice_st, 64> devices;
    auto& device = devices.at((index * 3) + static_cast<unsigned>(instance + 1));
    device = {.index = index, .instance = instance};
    return &device;
}

nvmlReturn_t copy(const std::string& text, char* into, unsigned length)
{
    into[text.copy(into, length - 1)] = '\0';
    return NVML_SUCCESS;
}
} // namespace

nvmlReturn_t nvmlInit_v2()
{
    return setting("MOCK_GPUS") == "broken" ? NVML_ERROR_LIB_RM_VERSION_MISMATCH : NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result)
{
    return result == NVML_ERROR_NO_PERMISSION ? "Insufficient Permissions" : "Driver/library version mismatch";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length)
{
    return copy("999.1", version, length);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* deviceCount)
{
    *deviceCount = static_cast<unsigned>(setting("MOCK_GPUS").size());
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device)
{
    *device = handle(index, -1);
    return kind_of(*device) == 'x' ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length)
{
    const auto index = std::to_string(device->index);
    return copy(device->instance < 0 ? "GPU-" + index + "abc" : "MIG-" + index + std::to_string(device->instance), uuid,
                length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length)
{
    return copy(kind_of(device) == 'b' ? "Mock B" : "Mock A", name, length);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t /*device*/, nvmlUtilization_t* utilization)
{
    *utilization = {.gpu = 73, .memory = 5};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory)
{
    const auto used = kind_of(device) == 'h' ? total_memory / 2 : total_memory / 16;
    *memory = {.total = total_memory, .free = total_memory - used, .used = used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* infoCount, nvmlProcessInfo_t* infos)
{
    *infoCount = kind_of(device) == 'h' ? 1 : 0;
    *infos = {.pid = static_cast<unsigned>(::getpid()),
              .usedGpuMemory = total_memory / 2,
              .gpuInstanceId = 0,
              .computeInstanceId = 0};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* currentMode, unsigned* pendingMode)
{
    *currentMode = *pendingMode = NVML_DEVICE_MIG_ENABLE;
    return kind_of(device) == 'm' ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t /*device*/, unsigned* count)
{
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t* migDevice)
{
    if (index >= 2)
    {
        return NVML_ERROR_NOT_FOUND;
    }
    *migDevice = handle(device->index, static_cast<int>(index));
    return NVML_SUCCESS;
}
