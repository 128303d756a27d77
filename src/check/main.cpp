// `%distributed check`: one rank of the self-test.
#include <iostream>

#include "check/gpu_check.hpp"
#include "check/pattern.hpp"
#include "devices/inventory.hpp"
#include "limits.hpp"

namespace
{
using namespace xdist;

void report_node(const environment& variables, bool has_gpus)
{
    const auto driver = query_driver();
    if (has_gpus)
    {
        std::cout << fmt::format("NVIDIA driver {}\n", driver.version);
    }
    else
    {
        std::cout << fmt::format("No GPU ({}), so only the CPU path is checked.\n",
                                 visible_gpus(driver, variables).problem);
    }
    std::error_code error;
    const auto shm = fs::space("/dev/shm", error);
    const auto available = error ? 0 : shm.available;
    std::cout << fmt::format(
        "/dev/shm has {} free{}", format_bytes(available),
        available < 512 * limits::mib
            ? ", too little for NCCL and loader workers; give the container --shm-size=1g or more\n"
            : "\n");
}
} // namespace

int main()
{
    std::cout << std::unitbuf;
    try
    {
        const auto variables = own_environment();
        if (!variables.contains("XEUS_DISTRIBUTED_GPUS"))
        {
            throw std::runtime_error("Run %distributed check in a notebook; this program is one rank of it.");
        }
        const bool has_gpus = variables.at("XEUS_DISTRIBUTED_GPUS") != "0";
        if (variables.at("LOCAL_RANK") == "0")
        {
            report_node(variables, has_gpus);
        }
        const peers ranks(variables);
        auto values = test_pattern(ranks.rank(), 64 * limits::kib);
        ranks.all_reduce(values);
        verify_sum(values, ranks.size());
        if (ranks.rank() == 0)
        {
            std::cout << fmt::format("TCP all-reduce on {}: correct\n",
                                     counted(static_cast<std::uint64_t>(ranks.size()), "rank"));
        }
        if (has_gpus)
        {
            check_gpus(ranks, variables);
        }
        return 0;
    }
    catch (const std::exception& error)
    {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
