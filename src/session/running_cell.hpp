#pragma once

#include <future>

#include "job/job.hpp"
#include "view/cell_view.hpp"
#include "view/log_writer.hpp"

namespace xdist
{
/// A cell as the kernel sees it: a job that runs it, and the two readers of its events.
class running_cell
{
public:
    /// Returns null, with `request` untouched, if the job has ended or is ending.
    static std::shared_ptr<running_cell> submit(std::shared_ptr<job> worker, cell_request& request,
                                                const front_end& shown_in, const fs::path& log_folder);
    running_cell(const running_cell&) = delete;
    running_cell& operator=(const running_cell&) = delete;
    ~running_cell();

    /// The next batch of output. It may be empty at the deadline or after a signal.
    std::vector<cell_output> wait(time_point deadline, bool& finished);
    void interrupt() { m_job->interrupt(); }
    /// Whether the last batch's question is still of use.
    bool awaits_answer();
    /// No text means that the front end takes no input.
    void answer(const std::optional<std::string>& text);

    /// Call once. It abandons the cell if that has not finished.
    cell_outcome take_outcome();
    /// Call after `take_outcome`. There are none if the cell never launched.
    const std::optional<rank_logs>& logs() const { return m_writer.files(); }
    const job& worker() const { return *m_job; }

private:
    running_cell(std::shared_ptr<job> worker, const cell_request& request, const front_end& shown_in,
                 const fs::path& log_folder);

    void keep_reading();
    void finish_reading();

    std::shared_ptr<job> m_job;
    std::shared_ptr<event_log> m_events;
    std::mutex m_view_lock;
    cell_view m_view;
    log_writer m_writer;
    bool m_is_on_job = false;
    /// While this runs, the writer is for its thread alone.
    std::future<void> m_reading;
};
} // namespace xdist
