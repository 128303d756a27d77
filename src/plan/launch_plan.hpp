#pragma once

#include "plan/tpu_plan.hpp"

namespace xdist
{
/// How many processes run at once on a node, and on what. A slot is a local rank, or a rank of a sweep's lane.
struct launch_plan
{
    int slots = 0;
    std::vector<visible_gpu> gpus;
    bool is_sweep = false;
    int per_trial = 1;
    bool is_group = false;
    int most_restarts = 0;
    bool on_tpu = false;
    tpu_plan tpus;
    /// Whether another process, such as the notebook or another rank, has or will take much of a rank's GPU.
    bool shares_gpus = false;
    /// Whether CUDA_VISIBLE_DEVICES has to be set for the ranks to see just `gpus`.
    bool masks_gpus = false;
    /// For each of a split cell's helpers, the GPUs that it sees. Its own has the index of the notebook's.
    strings helper_masks;
    /// The user's `env=`.
    environment variables;
    strings notices;

    /// Two ports for each rendezvous, and then one port for each slot that has TPU chips of its own.
    int port_count() const { return rendezvous_ports() + (tpus.chips.empty() ? 0 : slots); }
    int rendezvous_ports() const { return 2 * (is_sweep ? slots / per_trial : 1); }
    int first_port_of(int slot) const { return is_sweep ? 2 * (slot / per_trial) : 0; }
    /// Null on the CPU.
    const visible_gpu* gpu_of(int slot) const;
    std::string device_of(int slot) const;
    /// Each slot's GPU, by its UUID where that is known.
    strings gpus_in_use() const;
};

/// Throws `usage_error` if the node cannot give what the options ask for. A split cell's plan may have no slots.
launch_plan make_plan(const cell_options& options, const inventory& devices);
/// Throws `usage_error` if `show=` or `ranks=` names a rank or trial past `count`.
void check_indices(const cell_options& options, int count);
/// Whether `indices` names `index`. A negative entry counts from the end, and an absent list names every index.
bool is_among(const std::optional<std::vector<int>>& indices, int index, int count);

struct placement
{
    int node = 0;
    int nodes = 1;
    int slot = 0;
    std::string master_address;
    int master_port = 0;
    /// For JAX's coordinator, which cannot share torch's port.
    int second_port = 0;
    std::vector<int> tpu_ports;
    std::string run_id;
    int restart_count = 0;
    /// The node's network interface towards the others, if it is known.
    std::string interface;
};

/// What a process gets on top of `inherited`: torchrun's variables, its GPUs and the user's `env=`.
environment rank_variables(const launch_plan& plan, const placement& place, const environment& inherited);
} // namespace xdist
