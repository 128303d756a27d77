#include <optional>

#include "devices/gpu.hpp"
#include "platform/library.hpp"

namespace xdist
{
namespace
{
library loaded_driver()
{
    return {{"libcuda.so.1"}, RTLD_NOW | RTLD_NOLOAD};
}

/// Nothing before cuInit, when the count fails.
std::optional<int> count_cuda_devices()
{
    const auto driver = loaded_driver();
    auto* count_devices = driver.find<int(int*)>("cuDeviceGetCount");
    int count = 0;
    return count_devices != nullptr && count_devices(&count) == 0 ? std::optional(count) : std::nullopt;
}
} // namespace

bool has_started_cuda()
{
    return count_cuda_devices().has_value();
}

bool holds_cuda_context()
{
    const auto driver = loaded_driver();
    auto* context_state = driver.find<int(int, unsigned*, int*)>("cuDevicePrimaryCtxGetState");
    const int count = context_state == nullptr ? 0 : count_cuda_devices().value_or(0);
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
