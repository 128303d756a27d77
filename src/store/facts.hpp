#pragma once

#include "store/stored_job.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
job_facts facts_of(const cell_request& request, const strings& gpus);
} // namespace xdist
