#include "failure/remedies.hpp"

#include <algorithm>
#include <array>

#include "text/strings.hpp"

namespace xdist
{
std::string remedy_for(std::string_view evidence)
{
    struct remedy
    {
        const char* sign;
        const char* advice;
    };
    constexpr const char* gpu_memory =
        "The GPU is out of memory: lower the batch size, and look in %distributed status for what else holds it.";
    constexpr const char* small_shm = "/dev/shm is too small: give the container --shm-size=1g or more, or try "
                                      "env=NCCL_SHM_DISABLE=1 and num_workers=0.";
    constexpr const char* shared_gpu =
        "Two ranks chose one GPU: use nprocs=auto with init=nccl, or call torch.cuda.set_device(local_rank) first.";
    constexpr std::array remedies{
        remedy{.sign = "CUDA out of memory", .advice = gpu_memory},
        remedy{.sign = "CUDA error: out of memory", .advice = gpu_memory},
        remedy{.sign = "Duplicate GPU detected", .advice = shared_gpu},
        remedy{.sign = "Multiple Ranks are using the same GPU", .advice = shared_gpu},
        remedy{.sign = "but backend constrained to",
               .advice = R"(The code names one GPU, as in "cuda:0". Write "cuda", which is each rank's own.)"},
        remedy{.sign = "RESOURCE_EXHAUSTED: Out of memory",
               .advice = "JAX is out of memory: lower the batch size. If the notebook has used JAX too, restart it and "
                         "set XLA_PYTHON_CLIENT_PREALLOCATE=false first."},
        remedy{.sign = "invalid device ordinal",
               .advice = "A rank asked for a GPU that is not there: lower nprocs=, or use nprocs=auto."},
        remedy{.sign = "device-side assert",
               .advice = "The line that failed may be an earlier one: env=CUDA_LAUNCH_BLOCKING=1 shows which."},
        remedy{.sign = "/dev/shm/nccl-", .advice = small_shm},
        remedy{.sign = "insufficient shared memory", .advice = small_shm},
        remedy{.sign = "unable to allocate shared memory", .advice = small_shm},
        remedy{.sign = "could not unlink the shared memory file",
               .advice = "systemd deletes shared memory when you log out, unless you run: loginctl enable-linger"},
        remedy{.sign = "collective operation timeout",
               .advice = "NCCL timed out: check that every rank makes the same collective calls in the same order, "
                         "then run %distributed check."},
        remedy{.sign = "Default process group has not been initialized",
               .advice = "Add init=auto to the cell's first line, or call init_process_group in the cell."},
        remedy{.sign = "initialize the default process group twice",
               .advice = "The process group is already running: drop init=, or the cell's own init_process_group."},
    };
    const auto* found = std::ranges::find_if(remedies, [&](const remedy& one) { return contains(evidence, one.sign); });
    return found == remedies.end() ? "" : found->advice;
}

bool is_lost_peer(std::string_view error)
{
    constexpr std::array signs{"Connection closed by peer",
                               "Connection reset by peer",
                               "Broken pipe",
                               "Application timeout caused pair closure",
                               "Failed to recv",
                               "failed to recv",
                               "remote process exited",
                               "communicator was aborted",
                               "Connection refused"};
    const bool from_a_collective = contains(error, "gloo") || contains(error, "Gloo") || contains(error, "NCCL") ||
                                   contains(error, "torch.distributed.Dist") || contains(error, "pair closure");
    return from_a_collective && std::ranges::any_of(signs, [&](const char* sign) { return contains(error, sign); });
}
} // namespace xdist
