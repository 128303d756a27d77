#pragma once

#include <memory>

#include "failure/report.hpp"
#include "output/panel.hpp"
#include "platform/shared_memory.hpp"
#include "run/stop_plan.hpp"

namespace xdist
{
/// One rank's or one trial's part in a cell.
struct member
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

    int index = 0;
    int slot = 0;
    int process = -1;
    pid_t pid = 0;
    std::string device;
    /// False for a group's rank that `ranks=` leaves out. It still takes the cell's names.
    bool selected = true;

    phase state = phase::waiting;
    time_point started_at;
    time_point ended_at = never;
    /// It has made its last report on this cell.
    bool reported = false;
    bool exited = false;
    bool released = false;
    /// It serves its peers' rendezvous, so it stays until they have finished.
    bool lingers = false;
    time_point sever_at = never;
    bool awaits_results = false;
    /// The cell was being stopped before this member had failed by itself.
    bool asked_to_stop = false;
    /// It took the interrupt, and has not gone back to its work.
    bool is_handling = false;
    /// While handling it, it has been in one collective for some time.
    bool waits_for_peer = false;
    bool asked_to_save = false;
    bool is_saving = false;
    int saves_awaited = 0;
    /// No signal is sent to it before then.
    time_point spared_until;
    /// The harshest step of the stop that it has had.
    stop_action reached = stop_action::interrupt;
    bool was_cut_short = false;

    failure fault;
    std::string stack_dump;
    std::string last_errors;
    std::uint64_t memory = 0;
    std::uint64_t gpu_memory = 0;
    /// The last expression's bundle, and the rank's own notes for the kernel, both as JSON.
    std::string value;
    std::string notes;
    std::shared_ptr<mapping> results;
    /// What it saved because the cell failed, or because the notebook replaced it.
    std::vector<std::shared_ptr<mapping>> saves;

    bool is_awaited() const { return awaits_results || saves_awaited > 0; }
    bool is_busy() const { return !exited && (!reported || is_awaited()); }
    bool is_active() const { return state == phase::starting || state == phase::running; }
    const char* state_name() const;
    double seconds(time_point now) const;
    rank_outcome outcome() const;
    panel_row row(time_point now) const;
};
} // namespace xdist
