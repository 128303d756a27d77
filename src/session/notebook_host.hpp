#pragma once

#include "job/cell_host.hpp"

namespace xdist
{
/// The host of a split cell, whose one task is the notebook's own process. Only the kernel's thread may use it.
class notebook_host final : public cell_host
{
public:
    explicit notebook_host(cell_request request) : m_request(std::move(request)) {}

    const cell_request& request() const { return m_request; }
    /// Call once the log has its cursors.
    void begin();
    /// An event that says nothing new. It lets the run's recorder see that the cell has run long enough to matter.
    void show_life() { m_log->append(event::task_changed{m_status}); }
    void report(strings names, std::string rows);
    /// `error` is empty for a cell that succeeded.
    void end(const std::string& error, bool was_interrupted);

    std::shared_ptr<event_log> new_log() override { return m_log; }
    bool wait_for_events(time_point /*deadline*/) override { return false; }
    void interrupt() override {}
    void answer(int /*task_index*/, const to_rank::answer& /*given*/) override {}
    cell_outcome take_outcome() override;

private:
    cell_request m_request;
    std::shared_ptr<event_log> m_log = std::make_shared<event_log>();
    task_status m_status;
    verdict m_verdict;
};
} // namespace xdist
