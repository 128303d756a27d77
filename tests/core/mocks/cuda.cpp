// The driver as seen by a process that has a context on its one GPU. With MOCK_CUDA_NEEDS_INIT it is as a real driver
// is when it has just been loaded: it counts devices only after cuInit, has no context, and fails in a later fork.
#include <cstdlib>

#include <unistd.h>

namespace
{
constexpr int not_initialised = 3;
pid_t initialised_in = 0;

bool needs_init()
{
    return std::getenv("MOCK_CUDA_NEEDS_INIT") != nullptr; // NOLINT(concurrency-mt-unsafe)
}
} // namespace

extern "C" int cuInit(unsigned /*flags*/)
{
    initialised_in = initialised_in == 0 ? ::getpid() : initialised_in;
    return initialised_in == ::getpid() ? 0 : not_initialised;
}

extern "C" int cuDeviceGetCount(int* count)
{
    *count = 1;
    return !needs_init() || initialised_in == ::getpid() ? 0 : not_initialised;
}

extern "C" int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active)
{
    *flags = 0;
    *active = needs_init() ? 0 : 1;
    return 0;
}
