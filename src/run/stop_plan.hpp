#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "platform/time.hpp"

namespace xdist
{
enum class stop_reason : std::uint8_t
{
    failure,
    lost_peer,
    interrupt,
    timeout
};

enum class stop_action : std::uint8_t
{
    interrupt, ///< Record each stack, then raise one KeyboardInterrupt.
    sever,     ///< Break the process group, which frees ranks that wait in a collective.
    terminate,
    kill,
    abandon, ///< The agent itself does not answer.
};

/// The steps that stop a cell, each some time after the one before.
class stop_plan
{
public:
    /// `keep_ranks` is for a group, whose processes should survive.
    stop_plan(stop_reason reason, bool keep_ranks, time_point now);

    stop_reason reason() const { return m_reason; }
    /// Skips the waits, for a second interrupt.
    void hurry();
    std::optional<stop_action> take_due(time_point now);
    time_point next_due() const { return m_steps.empty() ? never : m_last + m_steps.front().wait; }

private:
    struct step
    {
        clock::duration wait;
        stop_action action;
    };

    stop_reason m_reason;
    bool m_keep_ranks;
    time_point m_last;
    std::deque<step> m_steps;
};
} // namespace xdist
