#pragma once

#include "background/follower.hpp"
#include "job/cell_host.hpp"

namespace xdist
{
/// A background job's own cell, from its start. An interrupt only detaches, and then the outcome has no tasks.
class attached_job final : public cell_host
{
public:
    explicit attached_job(const stored_job& job) : m_follower(job, event_reader::extent::all) {}

    std::shared_ptr<event_log> new_log() override { return m_log; }
    bool wait_for_events(time_point deadline) override;
    void interrupt() override;
    void answer(int /*task_index*/, const to_rank::answer& /*given*/) override {}
    cell_outcome take_outcome() override;
    void abandon() override { interrupt(); }

    const job_follower& follower() const { return m_follower; }

private:
    job_follower m_follower;
    std::shared_ptr<event_log> m_log = std::make_shared<event_log>();
};
} // namespace xdist
