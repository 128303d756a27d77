#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "platform/descriptor.hpp"
#include "reads/rewrite_log.hpp"

namespace xdist
{
/// A file as it was when it was opened for reading, or a folder that was listed.
struct noted_file
{
    std::string path;
    std::int64_t size = 0;
    std::int64_t changed_at_ns = 0;
    /// Zero for a folder.
    std::uint64_t digest = 0;
    /// Whether it was opened for writing too, as SQLite opens even a database that it only reads.
    bool is_writable = false;
};

/// Reads a file of over 32 MiB only in evenly spaced pieces. Throws `std::system_error`.
std::uint64_t digest_of_file(const std::string& path);

/// Notes, once each, the files that this process and its forks read: from any thread, and from compiled code too.
/// A file that has changed since the log began is a result and no input, so it is left out.
///
/// Only the latest log that is open takes notes. The caller keeps two threads from using logs at once.
class read_log
{
public:
    static constexpr std::size_t most_files = 2'000'000;

    /// Begins with the files that are open for reading. Leaves out the paths that start with one of `ignored`.
    explicit read_log(std::vector<std::string> ignored);
    read_log(const read_log&) = delete;
    read_log& operator=(const read_log&) = delete;
    ~read_log() { close(); }

    /// A library's reads are seen only after this has been called with the library loaded.
    static void cover_new_libraries();

    /// Takes the flags of `open`. Any thread may call it, and a fork too.
    void note(const char* opened, int flags) noexcept;
    /// Returns whether the path is new to the log, which will not note it again.
    bool claim(const std::string& path);
    /// What has been noted since the last call.
    std::vector<noted_file> take();
    /// The paths that the log's own thread has opened for writing since the last call, which only it may make.
    std::set<std::string> take_written() { return std::exchange(m_written, {}); }
    void close();

    rewrite_log rewrites;

private:
    void add(const std::string& path, bool is_writable);

    std::vector<std::string> m_ignored;
    std::int64_t m_began_at_ns;
    /// Forks share this file, and each note that they append stays whole.
    descriptor m_notes;
    std::int64_t m_taken = 0;
    /// In memory that forks share: the number of claimed paths, and then a table of their hashes.
    std::shared_ptr<std::uint64_t[]> m_claims;
    read_log* m_outer;
    int m_owner;
    std::thread::id m_thread = std::this_thread::get_id();
    std::set<std::string> m_written;
};
} // namespace xdist
