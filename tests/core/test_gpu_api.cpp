#include <cuda_runtime_api.h>
#include <nccl.h>

#include "check/gpu_api.hpp"
#include "support.hpp"

namespace
{
/// What the calling convention sees of a type.
template <class Type>
std::string passed_as()
{
    return fmt::format("{}{} ", std::is_class_v<Type> ? "struct" : "scalar", sizeof(Type));
}

template <class Result, class... Arguments>
std::string signature(std::type_identity<Result(Arguments...)> /*function*/)
{
    return (passed_as<Result>() + ... + passed_as<Arguments>());
}
} // namespace

#define CHECK_DECLARED_ALIKE(name)                                                                                     \
    CHECK(signature(std::type_identity<decltype(xdist::gpu_api::name)>()) ==                                           \
          signature(std::type_identity<decltype(::name)>()))

TEST_CASE("the self-test's declarations agree with NVIDIA's headers")
{
    using namespace xdist::gpu_api;
    CHECK(static_cast<int>(cuda_status::success) == cudaSuccess);
    CHECK(static_cast<int>(cuda_status::out_of_memory) == cudaErrorMemoryAllocation);
    CHECK(static_cast<int>(cuda_status::driver_too_old) == cudaErrorInsufficientDriver);
    CHECK(static_cast<int>(cuda_status::system_not_ready) == cudaErrorSystemNotReady);
    CHECK(static_cast<int>(nccl_status::success) == ncclSuccess);
    CHECK(static_cast<int>(nccl_status::invalid_usage) == ncclInvalidUsage);
    CHECK(host_to_device == cudaMemcpyHostToDevice);
    CHECK(device_to_host == cudaMemcpyDeviceToHost);
    CHECK(float32 == ncclFloat32);
    CHECK(sum == ncclSum);
    CHECK_DECLARED_ALIKE(cudaDriverGetVersion);
    CHECK_DECLARED_ALIKE(cudaRuntimeGetVersion);
    CHECK_DECLARED_ALIKE(cudaGetDeviceCount);
    CHECK_DECLARED_ALIKE(cudaSetDevice);
    CHECK_DECLARED_ALIKE(cudaDeviceCanAccessPeer);
    // The header overloads this one with a template.
    using allocator = std::remove_pointer_t<decltype(static_cast<cudaError_t (*)(void**, size_t)>(::cudaMalloc))>;
    CHECK(signature(std::type_identity<decltype(xdist::gpu_api::cudaMalloc)>()) ==
          signature(std::type_identity<allocator>()));
    CHECK_DECLARED_ALIKE(cudaMemcpy);
    CHECK_DECLARED_ALIKE(cudaDeviceSynchronize);
    CHECK_DECLARED_ALIKE(cudaGetErrorString);
    CHECK_DECLARED_ALIKE(ncclGetVersion);
    CHECK_DECLARED_ALIKE(ncclGetUniqueId);
    CHECK_DECLARED_ALIKE(ncclCommInitRank);
    CHECK_DECLARED_ALIKE(ncclAllReduce);
    CHECK_DECLARED_ALIKE(ncclCommDestroy);
    CHECK_DECLARED_ALIKE(ncclGetErrorString);
}
