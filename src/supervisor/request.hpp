#pragma once

#include <memory>

#include "failure/stack.hpp"
#include "messages/agent_messages.hpp"
#include "options/cell_options.hpp"
#include "platform/shared_memory.hpp"

namespace xdist
{
/// How to start a rank. The core does not know the program's language.
struct rank_program
{
    strings command;
    environment variables;
    /// Why the ranks must not be forked from templates. Empty if they may.
    std::string why_cold = "its ranks are plain programs";
    import_plan imports;
    /// The socket of each local slot's template, as the kernel's pool has assigned them.
    strings templates;
    /// The notebook's paths. A node with its own installation gets its own paths in their place, in every command.
    installation notebook;
    /// The variables that ranks on other machines get on top of that machine's own.
    environment carried;
};

/// What a cell needs of other machines. A program on each node checks the needs, and the core sends what is missing.
struct node_needs
{
    /// The checking program. Empty if there is nothing to check.
    strings command;
    /// The program reads this line, and may ask for parts of `files`.
    shared_bytes manifest;
    shared_bytes files;
};

struct cell_request
{
    cell_options options;
    rank_program program;
    /// The name and text of the file that the agent writes for the ranks. Without a name the ranks are plain programs,
    /// which are sent no cell.
    std::string module;
    shared_bytes source;
    /// The description goes to each rank unchanged.
    shared_bytes description;
    /// Null if the cell needs no data.
    std::shared_ptr<memory_file> data;
    /// The user's modules, as `module_snapshots` took them. Null if there are none, or if `needs` brings them.
    std::shared_ptr<memory_file> snapshot;
    node_needs needs;
    /// The name of the folder that the run gets if it matters, and what the notebook wants stored there. Without a
    /// name, as for a cell with `into=`, it gets none.
    std::string run_id;
    std::string notes;
    /// The code that comes with this cell. The supervisor adds the code of the job's earlier cells.
    std::shared_ptr<cell_sources> sources = std::make_shared<cell_sources>();
    /// For a sweep: a few words on each item.
    strings items;
};
} // namespace xdist
