#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "limits.hpp"
#include "platform/files.hpp"

namespace xdist
{
inline constexpr std::array stream_names{"stdout", "stderr"};

/// The files `rank-N.stdout` and `rank-N.stderr` of one cell. None stays open: a thousand ranks
/// would use up the kernel's descriptors.
class rank_logs
{
public:
    /// Creates the folder and empty files. If it cannot, `problem` says why.
    rank_logs(fs::path folder, int ranks, std::uint64_t cap = limits::log_file);

    /// Returns a notice the one time that a file stops taking bytes.
    std::optional<std::string> append(int rank, std::size_t stream, std::string_view bytes);
    fs::path path(int rank, std::size_t stream) const;
    const std::string& problem() const { return m_problem; }

private:
    struct progress
    {
        std::uint64_t written = 0;
        bool stopped = false;
    };

    fs::path m_folder;
    std::string m_problem;
    std::uint64_t m_cap;
    std::vector<std::array<progress, 2>> m_files;
};
} // namespace xdist
