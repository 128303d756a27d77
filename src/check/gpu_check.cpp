#include "check/gpu_check.hpp"

#include <future>
#include <iostream>

#include "check/gpu_api.hpp"
#include "check/pattern.hpp"
#include "limits.hpp"
#include "platform/library.hpp"

namespace xdist
{
namespace
{
using namespace gpu_api;

constexpr const char* setup_advice = "Likely cause: NCCL chose a network interface or shared memory that does not "
                                     "work. Try env=NCCL_SOCKET_IFNAME=<interface>, env=NCCL_IB_DISABLE=1 or "
                                     "env=NCCL_SHM_DISABLE=1; env=NCCL_DEBUG=INFO shows its choices.";
constexpr const char* transfer_advice = "Likely cause: peer-to-peer copies between the GPUs are broken, as with PCI "
                                        "ACS or an IOMMU. Try env=NCCL_P2P_DISABLE=1.";

std::string cuda_version(int number)
{
    return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
}

/// The copy that torch would use: a preloaded library, then the file that `variable` names, then the loader's choice.
library load_like_torch(const environment& variables, const char* variable, std::initializer_list<const char*> names)
{
    if (const library preloaded(names, RTLD_NOW | RTLD_NOLOAD); preloaded)
    {
        return preloaded;
    }
    const auto path = lookup(variables, variable);
    return path ? library({path->c_str()}) : library(names);
}

class gpu_check
{
public:
    gpu_check(const peers& ranks, const environment& variables)
        : m_ranks(ranks), m_limit(std::stoi(lookup(variables, "XEUS_DISTRIBUTED_CHECK_SECONDS").value_or("30"))),
          // The functions used here are the same in all three versions of the runtime.
          m_cuda(load_like_torch(variables, "XEUS_DISTRIBUTED_CUDART",
                                 {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"})),
          m_nccl(load_like_torch(variables, "XEUS_DISTRIBUTED_NCCL", {"libnccl.so.2"}))
    {
        if (!m_cuda)
        {
            throw std::runtime_error(
                "cannot load the CUDA runtime (libcudart). Install cuda-cudart, or a CUDA build of torch.");
        }
        if (!m_nccl)
        {
            throw std::runtime_error("cannot load NCCL (libnccl.so.2). Install nccl, or a CUDA build of torch.");
        }
        if (m_ranks.rank() == 0)
        {
            std::cout << fmt::format("Using {} and {}\n", m_cuda.path(), m_nccl.path());
        }
        report_versions();
        select_device(std::stoi(variables.at("LOCAL_RANK")));
    }

    void all_reduce()
    {
        unique_id id{};
        if (m_ranks.rank() == 0)
        {
            check(XDIST_SYMBOL(m_nccl, ncclGetUniqueId)(&id), "starting NCCL");
        }
        m_ranks.broadcast(id.bytes);
        void* communicator = nullptr;
        within_limit("starting NCCL", setup_advice,
                     [&]
                     {
                         check(
                             XDIST_SYMBOL(m_nccl, ncclCommInitRank)(&communicator, m_ranks.size(), id, m_ranks.rank()),
                             "starting NCCL");
                     });

        constexpr std::size_t bytes = 64 * limits::mib;
        constexpr int rounds = 10;
        auto values = test_pattern(m_ranks.rank(), bytes / sizeof(float));
        auto* allocate = XDIST_SYMBOL(m_cuda, cudaMalloc);
        void* input = nullptr;
        void* output = nullptr;
        check(allocate(&input, bytes), "allocating GPU memory");
        check(allocate(&output, bytes), "allocating GPU memory");
        check(XDIST_SYMBOL(m_cuda, cudaMemcpy)(input, values.data(), bytes, host_to_device), "copying to the GPU");
        const auto reduce = [&](int times)
        {
            within_limit("the all-reduce", transfer_advice,
                         [&]
                         {
                             for (int round = 0; round < times; ++round)
                             {
                                 check(XDIST_SYMBOL(m_nccl, ncclAllReduce)(input, output, values.size(), float32, sum,
                                                                           communicator, nullptr),
                                       "the all-reduce");
                             }
                             check(XDIST_SYMBOL(m_cuda, cudaDeviceSynchronize)(), "the all-reduce");
                         });
        };
        // The first round also connects the ranks.
        reduce(1);
        const auto start = clock::now();
        reduce(rounds);
        const auto seconds = seconds_between(start, clock::now()) / rounds;
        check(XDIST_SYMBOL(m_cuda, cudaMemcpy)(values.data(), output, bytes, device_to_host), "copying from the GPU");
        try
        {
            verify_sum(values, m_ranks.size());
        }
        catch (const std::runtime_error& error)
        {
            throw std::runtime_error(fmt::format("{}. {}", error.what(), transfer_advice));
        }
        within_limit("closing NCCL", transfer_advice,
                     [&] { check(XDIST_SYMBOL(m_nccl, ncclCommDestroy)(communicator), "closing NCCL"); });
        if (m_ranks.rank() == 0)
        {
            report_bandwidth(static_cast<double>(bytes) / seconds);
        }
    }

private:
    void check(cuda_status status, const char* step) const
    {
        if (status == cuda_status::success)
        {
            return;
        }
        const char* advice = "";
        if (status == cuda_status::driver_too_old)
        {
            advice = " The driver is older than this CUDA runtime: update it, or install an older cuda-version.";
        }
        else if (status == cuda_status::out_of_memory)
        {
            advice = " Something else fills the GPU: see %distributed status.";
        }
        else if (status == cuda_status::system_not_ready)
        {
            advice = " On an NVSwitch machine, start nvidia-fabricmanager.";
        }
        throw std::runtime_error(
            fmt::format("{} failed: {}.{}", step, XDIST_SYMBOL(m_cuda, cudaGetErrorString)(status), advice));
    }

    void check(nccl_status status, const char* step) const
    {
        if (status == nccl_status::success)
        {
            return;
        }
        const char* advice = status == nccl_status::invalid_usage
                                 ? "Likely cause: two ranks share a GPU, or they are MIG "
                                   "instances. Give each rank a whole GPU with gpus=."
                                 : setup_advice;
        throw std::runtime_error(
            fmt::format("{} failed: {}. {}", step, XDIST_SYMBOL(m_nccl, ncclGetErrorString)(status), advice));
    }

    /// A hung NCCL call cannot be cancelled, and aborting it can hang too, so the process ends instead.
    void within_limit(const char* step, const char* advice, const std::function<void()>& work) const
    {
        auto done = std::async(std::launch::async,
                               [&]
                               {
                                   check(XDIST_SYMBOL(m_cuda, cudaSetDevice)(m_device), step);
                                   work();
                               });
        if (done.wait_for(m_limit) == std::future_status::timeout)
        {
            std::cerr << fmt::format("{} hung for {} s. {}\n", step, m_limit.count(), advice);
            std::_Exit(1);
        }
        done.get();
    }

    void report_versions() const
    {
        int driver = 0;
        int runtime = 0;
        int nccl = 0;
        check(XDIST_SYMBOL(m_cuda, cudaDriverGetVersion)(&driver), "asking the driver's version");
        check(XDIST_SYMBOL(m_cuda, cudaRuntimeGetVersion)(&runtime), "starting CUDA");
        check(XDIST_SYMBOL(m_nccl, ncclGetVersion)(&nccl), "asking NCCL's version");
        if (m_ranks.rank() == 0)
        {
            std::cout << fmt::format("CUDA runtime {} (the driver supports {}), NCCL {}.{}.{}\n", cuda_version(runtime),
                                     cuda_version(driver), nccl / 10000, nccl % 10000 / 100, nccl % 100);
        }
    }

    void select_device(int local_rank)
    {
        int count = 0;
        check(XDIST_SYMBOL(m_cuda, cudaGetDeviceCount)(&count), "counting GPUs");
        m_device = local_rank % std::max(count, 1);
        check(XDIST_SYMBOL(m_cuda, cudaSetDevice)(m_device), "selecting the GPU");
        std::vector<int> reachable;
        for (int other = 0; other < count; ++other)
        {
            int can = 0;
            if (other != m_device)
            {
                check(XDIST_SYMBOL(m_cuda, cudaDeviceCanAccessPeer)(&can, m_device, other), "asking for peer access");
            }
            if (can != 0)
            {
                reachable.push_back(other);
            }
        }
        std::cout << fmt::format("GPU {} has peer access to {}\n", m_device,
                                 reachable.empty() ? "no other GPU" : name_ranks("GPU", reachable));
    }

    void report_bandwidth(double bytes_per_second) const
    {
        const double size = m_ranks.size();
        if (m_ranks.size() == 1)
        {
            std::cout << "NCCL all-reduce on 1 GPU: correct. One rank tests only a copy, and no link.\n";
            return;
        }
        // Each rank of a ring sends and receives 2(n-1)/n times the data.
        std::cout << fmt::format("NCCL all-reduce on {} GPUs: correct, bus bandwidth {:.1f} GB/s\n", m_ranks.size(),
                                 bytes_per_second * 2 * (size - 1) / size / 1e9);
    }

    const peers& m_ranks;
    std::chrono::seconds m_limit;
    library m_cuda;
    library m_nccl;
    int m_device = 0;
};
} // namespace

void check_gpus(const peers& ranks, const environment& variables)
{
    gpu_check(ranks, variables).all_reduce();
}
} // namespace xdist
