#include "devices/gpu.hpp"
#include "platform/library.hpp"

namespace xdist
{
bool has_started_cuda()
{
    const library driver({"libcuda.so.1"}, RTLD_NOW | RTLD_NOLOAD);
    auto* count_devices = driver.find<int(int*)>("cuDeviceGetCount");
    int count = 0;
    return count_devices != nullptr && count_devices(&count) == 0;
}

bool holds_cuda_context()
{
    const library driver({"libcuda.so.1"}, RTLD_NOW | RTLD_NOLOAD);
    auto* count_devices = driver.find<int(int*)>("cuDeviceGetCount");
    auto* context_state = driver.find<int(int, unsigned*, int*)>("cuDevicePrimaryCtxGetState");
    int count = 0;
    // Before cuInit the count fails, and then there can be no context.
    if (count_devices == nullptr || context_state == nullptr || count_devices(&count) != 0)
    {
        return false;
    }
    for (int device = 0; device < count; ++device)
    {
        unsigned flags = 0;
        int active = 0;
        if (context_state(device, &flags, &active) == 0 && active != 0)
        {
            return true;
        }
    }
    return false;
}
} // namespace xdist
