// The few parts of CUDA's and NCCL's interfaces that the self-test calls. Declaring them here lets every build have
// the self-test, since NCCL's header comes only with its large library. A core test compares them with the real ones.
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

using cudaDriverGetVersion = cuda_status(int* version);
using cudaRuntimeGetVersion = cuda_status(int* version);
using cudaGetDeviceCount = cuda_status(int* count);
using cudaSetDevice = cuda_status(int device);
using cudaDeviceCanAccessPeer = cuda_status(int* can, int device, int peer);
using cudaMalloc = cuda_status(void** address, std::size_t size);
using cudaMemcpy = cuda_status(void* to, const void* from, std::size_t size, int direction);
using cudaDeviceSynchronize = cuda_status();
using cudaGetErrorString = const char*(cuda_status status);

using ncclGetVersion = nccl_status(int* version);
using ncclGetUniqueId = nccl_status(unique_id* id);
using ncclCommInitRank = nccl_status(void** communicator, int size, unique_id id, int rank);
using ncclAllReduce = nccl_status(const void* input, void* output, std::size_t count, int type, int operation,
                                  void* communicator, void* stream);
using ncclCommDestroy = nccl_status(void* communicator);
using ncclGetErrorString = const char*(nccl_status status);
} // namespace xdist::gpu_api
