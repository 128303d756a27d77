#pragma once

#include <algorithm>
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
};

/// The steps that stop a cell, each some time after the one before.
class stop_plan
{
public:
    /// A rank reports each part of a save, so one that says nothing for this long is stuck.
    static constexpr auto silence_while_saving = 60s;

    /// `keep_ranks` is for a group, whose processes should survive.
    stop_plan(stop_reason reason, bool keep_ranks, time_point now);

    stop_reason reason() const { return m_reason; }
    bool is_by_user() const { return m_reason == stop_reason::interrupt || m_reason == stop_reason::timeout; }
    time_point began_at() const { return m_began_at; }
    /// Skips the waits, for a second interrupt.
    void hurry();
    bool is_hurried() const { return m_hurried; }
    /// Some rank has not had its last step yet.
    void keep_waiting(time_point now) { m_last_wait = now; }
    /// Whether every step was taken some time ago, so that the agent itself does not answer.
    bool gives_up(time_point now) const { return m_steps.empty() && now >= std::max(m_last, m_last_wait) + 2s; }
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
    bool m_hurried = false;
    time_point m_began_at;
    time_point m_last;
    time_point m_last_wait;
    std::deque<step> m_steps;
};
} // namespace xdist
