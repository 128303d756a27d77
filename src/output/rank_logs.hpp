#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "limits.hpp"
#include "platform/descriptor.hpp"
#include "platform/files.hpp"

namespace xdist
{
inline constexpr std::array stream_names{"stdout", "stderr"};

fs::path log_path(const fs::path& folder, int rank, std::size_t stream);

/// Where one cell writes its logs.
struct log_folder
{
    fs::path path;
    /// Open only for the folder of `logs=`, where its lock keeps other cells out.
    descriptor claim;
    /// Says why `path` is not the very folder that `logs=` names. Otherwise empty.
    std::string notice;
};

/// Creates the folder of `logs=`, or a subfolder if a running cell writes there. Throws `usage_error` if the folder
/// takes no files.
log_folder claim_users_log_folder(const fs::path& wanted);

/// The files `rank-N.stdout` and `rank-N.stderr` of one cell. No file stays open: a thousand ranks would use up the
/// kernel's descriptors.
class rank_logs
{
public:
    /// Creates no files: most cells leave most of their files empty, and nobody looks at them.
    rank_logs(fs::path folder, int ranks, std::uint64_t cap = limits::log_file);

    /// Creates the folder and every file that has had no bytes, emptying an earlier cell's. Returns any problem.
    std::optional<std::string> create_files();

    /// Returns a notice the one time that a file stops taking bytes.
    std::optional<std::string> append(int rank, std::size_t stream, std::string_view bytes);
    fs::path path(int rank, std::size_t stream) const { return log_path(m_folder, rank, stream); }
    const fs::path& folder() const { return m_folder; }
    int ranks() const { return static_cast<int>(m_files.size()); }

private:
    struct progress
    {
        std::uint64_t written = 0;
        bool exists = false;
        bool stopped = false;
    };

    void create(int rank, std::size_t stream);

    fs::path m_folder;
    std::uint64_t m_cap;
    std::vector<std::array<progress, 2>> m_files;
};
} // namespace xdist
