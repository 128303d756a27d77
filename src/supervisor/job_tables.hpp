#pragma once

#include "supervisor/nodes/node_survey.hpp"
#include "supervisor/process_table.hpp"

namespace xdist
{
/// The parts of a supervisor that last longer than one cell, and that each cell works with.
struct job_tables
{
    node_table& nodes;
    process_table& processes;
    data_relay& relay;
    node_survey& survey;
    outbox& outgoing;
};
} // namespace xdist
