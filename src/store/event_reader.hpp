#pragma once

#include <set>

#include "events/events.hpp"
#include "platform/descriptor.hpp"
#include "platform/files.hpp"

namespace xdist
{
/// Reads what an `event_writer` stores, while it is being written or long after. Missing or damaged events become a
/// notice.
class event_reader
{
public:
    enum class extent : std::uint8_t
    {
        all,
        /// Reads no file that is newer than the reader, so that reading comes to an end in a flood.
        so_far,
        /// Silently passes over all files but the newest.
        latest
    };

    event_reader(fs::path folder, extent wanted);

    /// Adds the next few MiB of events. Returns false if it has read all that there is for now.
    bool read(std::vector<event::any>& events);
    /// Takes records that the writer could not store.
    void read_records(shared_bytes& bytes, std::vector<event::any>& events);
    /// Notes damage if events are missing from a job that has ended and says that it wrote `count` events.
    void check_count(std::uint64_t count, std::vector<event::any>& events);

    std::uint64_t next_number() const { return m_next_number; }
    bool has_met_damage() const { return m_has_met_damage; }

private:
    std::set<std::int64_t> files() const;
    std::optional<std::int64_t> next_file() const;
    bool read_more(std::vector<event::any>& events);
    bool names_a_known_task(const event::any& what) const;
    void note_damage(const std::string& problem, std::vector<event::any>& events);

    fs::path m_folder;
    extent m_extent;
    std::int64_t m_last_wanted;
    std::int64_t m_index = -1;
    descriptor m_file;
    std::string m_unread;
    std::uint64_t m_next_number = 0;
    int m_tasks = 0;
    /// Whether a notice has explained the events that are missing here.
    bool m_is_in_gap = false;
    bool m_has_met_damage = false;
};
} // namespace xdist
