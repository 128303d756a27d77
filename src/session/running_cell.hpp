#pragma once

#include <future>

#include "job/job.hpp"
#include "store/run_recorder.hpp"
#include "view/cell_view.hpp"
#include "view/log_writer.hpp"

namespace xdist
{
/// A cell as the kernel sees it: a host that runs it, and the readers of its events.
class running_cell
{
public:
    /// Returns null, with `request` untouched, if the job has ended or is ending.
    static std::shared_ptr<running_cell> submit(const std::shared_ptr<job>& worker, cell_request& request,
                                                const front_end& shown_in, log_folder logs);
    /// Follows a cell that is already on `host`.
    static std::shared_ptr<running_cell> follow(std::shared_ptr<cell_host> host, const cell_request& request,
                                                const front_end& shown_in, log_folder logs, time_point started_at);
    running_cell(const running_cell&) = delete;
    running_cell& operator=(const running_cell&) = delete;
    ~running_cell();

    /// The next batch of output, which may be empty at the deadline or after a signal.
    std::vector<cell_output> wait(time_point deadline, bool& finished);
    void interrupt() { m_host->interrupt(); }
    /// Whether the last batch's question is still of use.
    bool awaits_answer();
    /// No text means that the front end takes no input.
    void answer(const std::optional<std::string>& text);

    /// Call once. Abandons the cell if it has not finished.
    cell_outcome take_outcome();
    /// After `take_outcome`: the folder of a foreground run that matters.
    const std::optional<stored_job>& run() const { return m_run; }
    /// Call after `take_outcome`.
    std::vector<event::metrics> take_metrics() { return m_view.take_metrics(); }
    /// Call after `take_outcome`. There are no logs if the cell never launched.
    const std::optional<rank_logs>& logs() const { return m_writer.files(); }
    /// Null unless a job of this kernel runs the cell.
    const job* worker() const { return dynamic_cast<const job*>(m_host.get()); }

private:
    running_cell(std::shared_ptr<cell_host> host, const cell_request& request, const front_end& shown_in,
                 log_folder logs, time_point started_at);

    void keep_reading();
    void write_unread();
    void finish_reading();

    std::shared_ptr<cell_host> m_host;
    std::shared_ptr<event_log> m_events;
    std::mutex m_view_lock;
    cell_view m_view;
    log_writer m_writer;
    std::optional<run_recorder> m_recorder;
    std::size_t m_parcels_seen = 0;
    std::optional<stored_job> m_run;
    bool m_is_on_host = false;
    /// While the reading thread runs, no other thread may use `m_writer`.
    std::future<void> m_reading;
};
} // namespace xdist
