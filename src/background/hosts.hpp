// The two kinds of cell that a kernel shows while a background job runs them.
#pragma once

#include "background/follower.hpp"
#include "job/cell_host.hpp"

namespace xdist
{
/// The job's own cell, from its start. An interrupt only detaches, and then the outcome has no tasks.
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

/// A cell with `into=`.
class cell_inside_job final : public cell_host
{
public:
    /// Throws `usage_error` if the job does not take it.
    cell_inside_job(const stored_job& job, const cell_request& request);

    std::shared_ptr<event_log> new_log() override { return m_log; }
    bool wait_for_events(time_point deadline) override;
    void interrupt() override { m_connection.send(to_background::interrupt{}); }
    void answer(int task_index, const to_rank::answer& given) override;
    cell_outcome take_outcome() override;

private:
    void take(const from_background::message& message);
    void end(cell_outcome outcome);
    void fail(const std::string& why);

    std::string m_job_name;
    job_connection m_connection;
    std::shared_ptr<event_log> m_log = std::make_shared<event_log>();
    cell_outcome m_outcome;
};
} // namespace xdist
