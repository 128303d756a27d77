#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "failure/stack.hpp"

namespace xdist
{
/// Why one rank did not finish its cell.
struct failure
{
    /// The exception's last line, or the launcher's own words. Empty if the process just ended.
    std::string summary;
    std::string traceback;
    /// The traceback without the message, so that errors which differ in a number count as one.
    std::string signature;
    std::optional<int> exit_code;
    int signal = 0;
    bool out_of_memory = false;
    /// The failure's place in the order of arrival.
    int order = 0;

    bool is_lost_peer() const;
};

struct rank_outcome
{
    enum class ending : std::uint8_t
    {
        finished,
        failed,
        stopped,
        absent
    };

    int rank = 0;
    ending how = ending::absent;
    failure fault;
    stack frames;
    std::string last_errors;
};

struct failure_report
{
    std::string headline;
    /// Lines to show above the headline.
    std::string details;
    int rank = -1;
    failure cause;
};

/// "rank 1 died of SIGSEGV", or "rank 1 failed: ValueError: ...".
std::string describe_failure(const std::string& who, const failure& fault);
/// Picks the cause among at least one failed rank. Trials are `independent`: none falls with another.
failure_report report_failure(const std::vector<rank_outcome>& outcomes, const std::string& noun,
                              const cell_sources& sources, bool independent);
/// Where each stopped rank was, with equal stacks grouped.
std::string report_places(const std::vector<rank_outcome>& outcomes, const std::string& noun,
                          const cell_sources& sources);
} // namespace xdist
