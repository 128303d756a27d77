#include "output/rank_logs.hpp"

#include <fcntl.h>
#include <sys/file.h>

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
        // No parent is created: a private parent that a temp cleaner took must not come back open to all.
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

log_folder claim_users_log_folder(const fs::path& wanted)
{
    log_folder folder{.path = fs::absolute(wanted), .claim = {}, .notice = ""};
    try
    {
        for (int number = 2;; ++number)
        {
            fs::create_directories(folder.path);
            // The lock is on a file, since NFS locks no folder. A file system without locks keeps no cell out.
            folder.claim =
                descriptor(::open(log_path(folder.path, 0, 0).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), "open");
            if (::flock(folder.claim.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            {
                return folder;
            }
            folder.path = fs::absolute(wanted) / std::to_string(number);
            folder.notice = fmt::format("a running job or cell writes to logs={}, so this cell's logs are in {}",
                                        wanted.string(), folder.path.string());
        }
    }
    catch (const std::system_error& error)
    {
        throw usage_error(fmt::format("cannot keep logs in {}: {}", folder.path.string(), error.code().message()));
    }
}

fs::path log_path(const fs::path& folder, int rank, std::size_t stream)
{
    return folder / fmt::format("rank-{}.{}", rank, stream_names.at(stream));
}
} // namespace xdist
