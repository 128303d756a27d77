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
        std::cout << concat("NVIDIA driver ", driver.version, '\n');
    }
    else
    {
        std::cout << concat("No GPU (", visible_gpus(driver, variables).problem,
                            "), so only the CPU path is checked.\n");
    }
    std::error_code error;
    const auto shm = fs::space("/dev/shm", error);
    const auto available = error ? 0 : shm.available;
    std::cout << concat("/dev/shm has ", format_bytes(available), " free",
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
            std::cout << concat("TCP all-reduce on ", counted(static_cast<std::uint64_t>(ranks.size()), "rank"),
                                ": correct\n");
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
