#pragma once

#include <optional>

#include "events/event_log.hpp"
#include "output/rank_logs.hpp"

namespace xdist
{
/// Reads a cell's events and writes its ranks' log files. A file that takes no more becomes a notice in the cell.
class log_writer
{
public:
    /// Empties the files in the folder of `logs=` at the launch, so that they cannot show an earlier cell's lines.
    log_writer(event_log& events, log_folder folder);

    /// Returns true when there is something to write, and false when the cell has ended and there is not. The 20 ms
    /// pause lets a flood be written in a few large pieces.
    bool wait() const { return m_cursor.wait(20ms); }
    void write_unread();
    /// There are no files if the cell has not launched.
    const std::optional<rank_logs>& files() const { return m_files; }

private:
    void report(const std::optional<std::string>& problem);

    event_log& m_events;
    event_log::cursor m_cursor;
    log_folder m_folder;
    std::optional<rank_logs> m_files;
};
} // namespace xdist
