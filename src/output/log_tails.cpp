#include "output/log_tails.hpp"

#include <fstream>

#include "errors.hpp"
#include "output/line_assembler.hpp"

namespace xdist
{
namespace
{
// With labels, these limits stay under the megabyte a second past which Jupyter's server drops output.
constexpr std::uint64_t most_read_bytes = 200'000;
constexpr std::uint64_t most_read_lines = 20'000;

struct log_file
{
    int rank;
    fs::path path;
    std::uint64_t size;
};

std::string tail_of(const log_file& log, const std::string& label, std::size_t files)
{
    std::string bytes(std::min(log.size, most_read_bytes / files), '\0');
    std::ifstream(log.path, std::ios::binary)
        .seekg(static_cast<std::streamoff>(log.size - bytes.size()))
        .read(bytes.data(), std::ssize(bytes));

    // The tail begins at a line's start, unless not even one whole line was read.
    std::size_t start = 0;
    auto lines = std::min<std::uint64_t>(2000, 1 + (most_read_lines / files));
    for (auto end = bytes.size(); lines > 0 && end > 0; --lines)
    {
        end = std::string_view(bytes).substr(0, end - 1).rfind('\n') + 1;
        start = end > 0 || bytes.size() == log.size ? end : start;
    }
    const auto skipped = log.size - bytes.size() + start;
    auto text = fmt::format("--- {}{}\n", log.path.filename().string(),
                            skipped > 0 ? ", after its first " + format_bytes(skipped) : "");
    const auto show = [&](std::string_view line) { text.append(label).append(line).push_back('\n'); };
    line_assembler assembler(most_read_bytes);
    assembler.feed(std::string_view(bytes).substr(start), show);
    assembler.finish(show);
    return text;
}
} // namespace

std::string log_tails(const rank_logs& logs, const std::string& noun, const strings& words)
{
    const auto chosen = words.empty() ? std::nullopt : to_integer(words[0]);
    if (!words.empty() && (words.size() > 1 || !chosen || *chosen < 0 || *chosen >= logs.ranks()))
    {
        throw usage_error(
            fmt::format("logs takes one {}, from 0 to {}, not '{}'", noun, logs.ranks() - 1, join(words, " ")));
    }
    std::vector<log_file> files;
    for (int rank = 0; rank < logs.ranks(); ++rank)
    {
        for (std::size_t stream = 0; stream < stream_names.size() && chosen.value_or(rank) == rank; ++stream)
        {
            std::error_code missing;
            const auto path = logs.path(rank, stream);
            if (const auto size = fs::file_size(path, missing); !missing && size > 0)
            {
                files.push_back({.rank = rank, .path = path, .size = size});
            }
        }
    }
    auto text = fmt::format("Logs are in {}{}", logs.folder().string(), files.empty() ? ", and hold nothing\n" : "\n");
    for (const auto& log : files)
    {
        text += tail_of(log, fmt::format("[{} {}] ", noun, log.rank), files.size());
    }
    return text;
}
} // namespace xdist
