// The two readers of a background job that need no cell to be running.
#pragma once

#include "background/follower.hpp"
#include "view/cell_view.hpp"
#include "view/job_panel.hpp"

namespace xdist
{
/// Keeps the panel of a job that this kernel has started. Only one thread at a time may use a watch.
class job_watch
{
public:
    explicit job_watch(const stored_job& job);

    /// Reads what is new, and gives the panel as it is now.
    cell_output refresh();
    bool has_begun() const { return m_panel.has_begun(); }
    bool has_ended() const { return m_follower.has_ended(); }

private:
    job_follower m_follower;
    job_panel m_panel;
};

/// A job's whole output for a terminal: from every rank, and not throttled.
class job_transcript
{
public:
    /// Without `follows`, the transcript ends with the output so far.
    job_transcript(const stored_job& job, bool follows);

    /// Never waits, so the batch may be empty.
    std::vector<cell_output> next();
    bool has_ended() const { return m_view.has_ended(); }
    /// Whether the last batch has reached the end of what there is for now.
    bool is_at_rest() const { return m_is_at_rest; }
    const job_follower& follower() const { return m_follower; }

private:
    bool m_follows;
    bool m_is_at_rest = false;
    job_follower m_follower;
    event_log m_log;
    cell_view m_view;
};
} // namespace xdist
