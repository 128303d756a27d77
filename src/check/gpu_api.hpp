// The few parts of CUDA's and NCCL's interfaces that the self-test calls. Declaring them here lets every build have the
// self-test, since NCCL's header comes only with its large library. A core test compares them with the real headers.
#pragma once

#include <array>
#include <cstddef>

namespace xdist::gpu_api
{
enum class cuda_status : int // NOLINT(performance-enum-size): the libraries pass an int.
{
    success = 0,
    out_of_memory = 2,
    driver_too_old = 35,
    system_not_ready = 802
};

enum class nccl_status : int // NOLINT(performance-enum-size): the libraries pass an int.
{
    success = 0,
    invalid_usage = 5
};

constexpr int host_to_device = 1;
constexpr int device_to_host = 2;
constexpr int float32 = 7;
constexpr int sum = 0;

struct unique_id
{
    std::array<char, 128> bytes;
};

// The functions below are only declared, for XDIST_SYMBOL to take their types from.
cuda_status cudaDriverGetVersion(int* version);
cuda_status cudaRuntimeGetVersion(int* version);
cuda_status cudaGetDeviceCount(int* count);
cuda_status cudaSetDevice(int device);
cuda_status cudaDeviceCanAccessPeer(int* can, int device, int peer);
cuda_status cudaMalloc(void** address, std::size_t size);
cuda_status cudaMemcpy(void* to, const void* from, std::size_t size, int direction);
cuda_status cudaDeviceSynchronize();
const char* cudaGetErrorString(cuda_status status);

nccl_status ncclGetVersion(int* version);
nccl_status ncclGetUniqueId(unique_id* id);
nccl_status ncclCommInitRank(void** communicator, int size, unique_id id, int rank);
nccl_status ncclAllReduce(const void* input, void* output, std::size_t count, int type, int operation,
                          void* communicator, void* stream);
nccl_status ncclCommDestroy(void* communicator);
const char* ncclGetErrorString(nccl_status status);
} // namespace xdist::gpu_api
