// Device memory is host memory. MOCK_FAULT=driver makes the runtime refuse an old driver.
#include <cstring>

#include <cuda_runtime_api.h>

#include "setting.hpp"

cudaError_t cudaDriverGetVersion(int* driverVersion)
{
    *driverVersion = 13010;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion)
{
    *runtimeVersion = 13000;
    return setting("MOCK_FAULT") == "driver" ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count)
{
    *count = static_cast<int>(setting("MOCK_GPUS").size());
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int /*device*/, int /*peerDevice*/)
{
    *canAccessPeer = 1;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size)
{
    *devPtr = ::operator new(size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/)
{
    std::memcpy(dst, src, count);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/)
{
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize()
{
    return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/)
{
    return "mock CUDA error";
}
