#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace xdist
{
/// A file as it was just before it was begun anew.
struct rewritten_file
{
    std::string path;
    bool existed = false;
    /// Absent for a file that is too large to keep in memory.
    std::optional<std::string> contents;
    std::int64_t changed_at_ns = 0;
};

/// Keeps what each file in a folder held before its first rewrite, until somebody takes it.
///
/// It runs inside a library's call to `open`, on any thread, where no Python code may run.
class rewrite_log
{
public:
    static constexpr std::int64_t most_bytes = 256 << 20;

    /// `folder` ends with a slash. `counts` is asked on the writer's thread, and `wake` is called after each note.
    void begin(std::string folder, std::function<bool()> counts, std::function<void()> wake);
    /// Does nothing in a fork.
    void note(const char* opened) noexcept;
    std::vector<rewritten_file> take();

private:
    std::mutex m_mutex;
    std::atomic<int> m_owner = 0;
    std::string m_folder;
    std::function<bool()> m_counts;
    std::function<void()> m_wake;
    std::set<std::string> m_noted;
    std::vector<rewritten_file> m_files;
};
} // namespace xdist
