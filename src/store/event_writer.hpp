#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "events/events.hpp"
#include "limits.hpp"
#include "platform/descriptor.hpp"
#include "platform/files.hpp"

namespace xdist
{
fs::path event_file(const fs::path& folder, std::int64_t index);

/// Stores a job's events in a row of files. At the cap, the oldest file but the first is dropped, apart from its
/// reported numbers, so each file begins with the earlier events that a reader cannot do without. What the disk does
/// not take waits in memory.
class event_writer
{
public:
    explicit event_writer(fs::path folder, std::size_t cap = limits::stored_output, bool is_remote = false);

    void add(const event::any& what);
    /// Throws `std::system_error` if the disk does not take everything. The next call goes on from there.
    void write();
    /// Leaves a gap, which readers explain as missing output.
    void skip() { ++m_next_number; }
    void wait_for_disk();

    /// The records from number `first` on that are not yet in a file.
    std::string unwritten(std::uint64_t first) const;
    std::uint64_t next_number() const { return m_next_number; }

private:
    /// An event's type, and its task or its place among the notices. Only a subject's latest event lasts.
    using subject = std::pair<std::size_t, int>;

    struct entry
    {
        std::uint64_t number = 0;
        std::string bytes;
        /// Unset for an event that later files do not repeat, such as output.
        std::optional<subject> about;
        /// Reported numbers outlast the output around them, up to a limit of their own.
        bool is_kept_number = false;
    };

    bool is_news(const event::any& what);
    std::optional<subject> subject_of(const event::any& what);
    void drop_old_output();
    void start_file();
    void make_room(std::size_t bytes);
    void drop_file(std::int64_t index);
    void write_rest();
    void note_for_listings(const event::any& what);
    void write_for_listings();

    fs::path m_folder;
    std::size_t m_cap;
    std::size_t m_file_size;
    std::uint64_t m_next_number = 0;
    int m_notices = 0;
    std::map<int, event::memory_measured> m_memory;

    std::deque<entry> m_unwritten;
    std::size_t m_unwritten_bytes = 0;
    /// What is left to write of the first `m_begun` entries of `m_unwritten`.
    std::string m_rest;
    std::size_t m_begun = 0;
    std::map<subject, entry> m_lasting;

    descriptor m_file;
    /// The size of each file, by its index.
    std::map<std::int64_t, std::size_t> m_sizes;
    std::size_t m_new_in_file = 0;
    std::size_t m_number_bytes = 0;
    /// Each task's last value of each reported number, and the machines of the ranks. Each has a small file of its own.
    std::map<std::string, std::map<int, double>> m_last_numbers;
    std::set<std::string> m_nodes;
    bool m_has_new_numbers = false;
    bool m_has_new_nodes = false;
    time_point m_write_numbers_at;
    bool m_is_remote;
    std::set<std::int64_t> m_files_with_numbers;
};
} // namespace xdist
