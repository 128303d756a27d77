#include "output/rank_logs.hpp"

#include "errors.hpp"
#include "text/strings.hpp"

namespace xdist
{
rank_logs::rank_logs(fs::path folder, int ranks, std::uint64_t cap)
    : m_folder(std::move(folder)), m_cap(cap), m_files(static_cast<std::size_t>(ranks))
{
}

void rank_logs::create(int rank, std::size_t stream)
{
    if (auto& file = m_files.at(static_cast<std::size_t>(rank)).at(stream); !file.exists)
    {
        // Only the last part is created: a private parent that a temp cleaner took must not come back open to all.
        fs::create_directory(m_folder);
        write_file(path(rank, stream), "");
        file.exists = true;
    }
}

std::optional<std::string> rank_logs::create_files()
{
    try
    {
        for (int rank = 0; rank < ranks(); ++rank)
        {
            create(rank, 0);
            create(rank, 1);
        }
        return std::nullopt;
    }
    catch (const std::system_error& error)
    {
        return fmt::format("cannot keep logs in {}: {}", m_folder.string(), error.code().message());
    }
}

std::optional<std::string> rank_logs::append(int rank, std::size_t stream, std::string_view bytes)
{
    auto& file = m_files.at(static_cast<std::size_t>(rank)).at(stream);
    if (file.stopped)
    {
        return std::nullopt;
    }
    const auto kept = bytes.substr(0, m_cap - file.written);
    auto reason = kept.size() < bytes.size() ? "it has reached " + format_bytes(m_cap) : "";
    try
    {
        create(rank, stream);
        append_file(path(rank, stream), kept);
    }
    catch (const std::system_error& error)
    {
        reason = error.code().message();
    }
    file.written += kept.size();
    file.stopped = !reason.empty();
    return file.stopped
               ? std::optional(fmt::format("the log {} takes no more: {}", path(rank, stream).string(), reason))
               : std::nullopt;
}

fs::path prepare_users_log_folder(const fs::path& wanted)
{
    auto folder = fs::absolute(wanted);
    // Where this fails, the next step says why.
    std::error_code ignored;
    fs::create_directories(folder, ignored);
    if (const auto problem = rank_logs(folder, 1).create_files())
    {
        throw usage_error(*problem);
    }
    return folder;
}

fs::path log_path(const fs::path& folder, int rank, std::size_t stream)
{
    return folder / fmt::format("rank-{}.{}", rank, stream_names.at(stream));
}
} // namespace xdist
