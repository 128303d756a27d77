#pragma once

#include <cstddef>

/// Limits that the manual states.
namespace xdist::limits
{
inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

inline constexpr int ranks_per_node = 1024;
inline constexpr int nodes = 1024;
inline constexpr int restarts = 1000;
inline constexpr int sweep_items = 10'000;
inline constexpr std::size_t option_line = 64 * kib;
inline constexpr std::size_t cell = 4 * mib;
inline constexpr std::size_t message = 64 * mib;
inline constexpr std::size_t shown_line = 64 * kib;
inline constexpr std::size_t unthrottled_line = 8 * mib;
inline constexpr std::size_t log_file = gib;
inline constexpr std::size_t output_between_cells = mib;
inline constexpr std::size_t metrics = 256 * mib;
inline constexpr std::size_t modules = 32 * mib;
inline constexpr std::size_t module_files = 10'000;
inline constexpr std::size_t plain_folders = 64;
inline constexpr std::size_t job_name = 64;
inline constexpr std::size_t stored_output = 256 * mib;
inline constexpr std::size_t spare_runs_size = 32 * gib;
inline constexpr std::size_t spare_runs = 2000;
} // namespace xdist::limits
