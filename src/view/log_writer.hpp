#pragma once

#include <optional>
#include <thread>

#include "events/event_log.hpp"
#include "output/rank_logs.hpp"

namespace xdist
{
/// Reads a cell's events and writes its ranks' log files. A file that takes no more becomes a notice in the cell.
class log_writer
{
public:
    /// `is_users_folder` empties the files at the launch, so that they cannot show an earlier cell's lines.
    log_writer(event_log& events, fs::path folder, bool is_users_folder);
    log_writer(const log_writer&) = delete;
    log_writer& operator=(const log_writer&) = delete;
    /// The cell must have ended by then.
    ~log_writer();

    /// Goes on writing on a thread of its own, so that a slow disk does not hold up the caller.
    /// A cell that ends at once is better off without one.
    void start_thread();
    bool has_thread() const { return m_thread.joinable(); }
    /// Call once the cell has ended. Returns when everything is written, with the files unless it never launched.
    const std::optional<rank_logs>& finish();

private:
    void write_unread();
    std::optional<std::string> write(const event::any& what);

    event_log& m_events;
    event_log::cursor m_cursor;
    fs::path m_folder;
    bool m_is_users_folder;
    std::optional<rank_logs> m_files;
    std::thread m_thread;
};
} // namespace xdist
