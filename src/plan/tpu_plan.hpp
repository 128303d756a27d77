#pragma once

#include "devices/inventory.hpp"
#include "options/cell_options.hpp"

namespace xdist
{
/// How the processes of a job divide a host's TPU chips. libtpu gives every chip to a process that is not told.
struct tpu_plan
{
    /// Each slot's value for TPU_VISIBLE_CHIPS. Empty where the framework divides them itself.
    strings chips;
    std::string process_bounds;
    std::string chips_per_process_bounds;

    bool operator==(const tpu_plan&) const = default;
};

/// Throws `usage_error` if the runtime that `init=` names cannot use that many processes.
tpu_plan plan_tpus(const cell_options& options, const inventory& devices, int slots);
/// `ports` has one port for each slot.
environment tpu_variables(const tpu_plan& plan, int slot, const std::vector<int>& ports);
} // namespace xdist
