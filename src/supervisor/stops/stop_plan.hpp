#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "platform/time.hpp"

namespace xdist
{
enum class stop_reason : std::uint8_t
{
    failure,
    /// A rank failed only because its connection to a peer broke.
    lost_peer,
    interrupt,
    timeout
};

inline bool is_by_user(stop_reason reason)
{
    return reason == stop_reason::interrupt || reason == stop_reason::timeout;
}

/// Actions, mildest first. From `abort_collectives` on, a step waits for a rank that is handling the stop or saving.
enum class stop_action : std::uint8_t
{
    /// From here on, a rank's error is a result of the stop and not a failure of its own.
    begin,
    /// Record each stack, then raise one KeyboardInterrupt.
    interrupt,
    /// End a rank that has not begun the cell, and so has nothing to lose.
    terminate_if_starting,
    abort_collectives,
    save_results,
    terminate,
    kill,
    /// Stop waiting for an answer.
    give_up,
};

struct stop_step
{
    stop_action action = stop_action::begin;
    /// How long after the previous step was due this step is due.
    clock::duration wait{};
    /// Once the plan is hurried: how long after the previous step was taken this step is due.
    clock::duration hurried_wait{};
};
using stop_steps = std::vector<stop_step>;

/// The one way in which anything is stopped: steps that get harsher, each due some time after the previous step. Each
/// task of a stopping cell has a plan, and so does a job that is ending.
class stop_plan
{
public:
    stop_plan(stop_steps steps, time_point now) : m_steps(std::move(steps)), m_last_due(now), m_last_taken(now) {}

    /// The next step, if its time has come. The step stays next until `take`.
    std::optional<stop_action> due(time_point now) const;
    void take(time_point now);
    time_point next_due() const;
    /// Changes to the short waits, for a second interrupt.
    void hurry() { m_is_hurried = true; }
    bool is_hurried() const { return m_is_hurried; }

private:
    stop_steps m_steps;
    std::size_t m_taken = 0;
    time_point m_last_due;
    time_point m_last_taken;
    bool m_is_hurried = false;
};
} // namespace xdist
