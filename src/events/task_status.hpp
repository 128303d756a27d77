#pragma once

#include <cstdint>
#include <string>

#include "messages/raw_message.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// What a reader may know of a task, which is one rank's or one trial's part in a cell.
struct task_status
{
    enum class phase : std::uint8_t
    {
        waiting,
        starting,
        running,
        done,
        failed,
        stopped
    };

    enum class stop_response : std::uint8_t
    {
        not_asked,
        /// The cell was being stopped before this task had ended by itself.
        asked,
        /// The task took the interrupt, and has not gone back to its work.
        handling,
        /// The task is handling the interrupt, but has been in one collective for some time.
        handling_but_waiting
    };

    /// The `problem` of a task whose error only says that another rank went away.
    static constexpr const char* lost_peer = "lost its peer";

    int index = 0;
    /// False for a group's rank that `ranks=` leaves out.
    bool selected = true;
    phase state = phase::waiting;
    stop_response response = stop_response::not_asked;
    bool is_saving = false;
    /// Only a background job's ranks say when the notebook's names have arrived.
    bool has_names = false;
    std::string device;
    time_point started_at;
    time_point ended_at = never;
    /// A few words on why the task failed.
    std::string problem;
    /// A few words on a trial's results.
    std::string gathered;
    XDIST_FIELDS(index, selected, state, response, is_saving, has_names, device, started_at, ended_at, problem,
                 gathered)

    bool is_active() const { return state == phase::starting || state == phase::running; }
    bool has_lost_peer() const { return problem == lost_peer; }
    bool was_asked_to_stop() const { return response != stop_response::not_asked; }
    bool is_handling_stop() const { return response >= stop_response::handling; }
    const char* state_name() const;
    double seconds(time_point now) const;
};
} // namespace xdist
