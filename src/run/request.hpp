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
    /// All else that a started rank depends on. Standby ranks are only taken while it is unchanged.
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
    json order = json::object();
    std::shared_ptr<memory_file> payload;
    cell_sources sources;
    /// For a sweep: a few words on each item.
    strings items;
};
} // namespace xdist
