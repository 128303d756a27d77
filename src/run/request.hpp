#pragma once

#include <memory>

#include "failure/stack.hpp"
#include "options/cell_options.hpp"
#include "platform/shared_memory.hpp"
#include "wire/message.hpp"

namespace xdist
{
/// How to start a rank. The core does not know what language it speaks.
struct launch_context
{
    strings command;
    environment variables;
    /// All else that a started rank depends on, to which the session adds what any process would inherit.
    /// Standby ranks are only taken while it is unchanged.
    std::string fingerprint;
    /// What a standby rank may import ahead of this cell, in order.
    strings imports;
};

struct cell_request
{
    cell_options options;
    launch_context launch;
    /// The name and text of the file that the agent writes for the ranks. No name: they are plain programs.
    std::string module;
    std::string source;
    /// Passed to each rank as it is.
    std::string header;
    /// Null if the cell needs no data.
    std::shared_ptr<memory_file> payload;
    /// The code that comes with this cell. The job adds that of its earlier cells.
    std::shared_ptr<cell_sources> sources = std::make_shared<cell_sources>();
    /// What the kernel has said in the cell already, and whether its front end can clear a cell.
    std::string notices;
    bool can_clear = true;
    /// For a sweep: a few words on each item.
    strings items;
};
} // namespace xdist
