#pragma once

#include "background/client.hpp"
#include "job/cell_host.hpp"

namespace xdist
{
/// The kernel's end of a cell with `into=`.
class cell_inside_job final : public cell_host
{
public:
    /// Throws `usage_error` if the job does not take the cell.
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
