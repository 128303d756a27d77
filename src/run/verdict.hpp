#pragma once

#include "run/member.hpp"
#include "run/request.hpp"
#include "run/stop_plan.hpp"

namespace xdist
{
/// How a cell ended, in the words that its error shows.
struct verdict
{
    enum class ending : std::uint8_t
    {
        ok,
        failed,
        interrupted
    };

    ending how = ending::ok;
    failure_report report;
};

/// `lost` says why the agents went away, if they did so unasked.
verdict judge(const std::vector<member>& members, const cell_request& request, std::optional<stop_reason> stopped_by,
              const std::string& lost);
/// A failed or unfinished trial's own report, for its place in the gathered lists.
failure_report judge_trial(const member& trial, const cell_sources& sources);
} // namespace xdist
