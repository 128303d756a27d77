#include "reads/rewrite_log.hpp"

#include <cerrno>
#include <filesystem>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "platform/descriptor.hpp"

namespace xdist
{
namespace
{
rewritten_file version_of(const std::string& path)
{
    rewritten_file file{path, false, std::nullopt, 0};
    struct stat status{};
    file.existed = ::stat(path.c_str(), &status) == 0;
    file.changed_at_ns = (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec;
    if (file.existed && S_ISREG(status.st_mode) && status.st_size <= rewrite_log::most_bytes)
    {
        // The C++ library's streams would come back here, through the redirected `fopen`.
        descriptor source(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open " + path);
        for (auto& contents = file.contents.emplace(); source;)
        {
            read_waiting(source, contents);
        }
    }
    return file;
}
} // namespace

void rewrite_log::begin(std::string folder, std::function<bool()> counts, std::function<void()> wake)
{
    m_folder = std::move(folder);
    m_counts = std::move(counts);
    m_wake = std::move(wake);
    m_owner = ::getpid();
}

void rewrite_log::note(const char* opened) noexcept
{
    const int errno_before = errno;
    try
    {
        const std::string path = std::filesystem::absolute(opened).lexically_normal();
        if (m_owner == ::getpid() && path.starts_with(m_folder) && m_counts())
        {
            const std::scoped_lock lock(m_mutex);
            if (m_noted.insert(path).second)
            {
                m_files.push_back(version_of(path));
                m_wake();
            }
        }
    }
    catch (const std::exception&) // NOLINT(bugprone-empty-catch)
    {
        // The caller is a library that is opening its file, and expects no exception.
    }
    errno = errno_before;
}

std::vector<rewritten_file> rewrite_log::take()
{
    // A fork may have been made while a thread held the lock.
    if (m_owner != ::getpid())
    {
        return {};
    }
    const std::scoped_lock lock(m_mutex);
    return std::exchange(m_files, {});
}
} // namespace xdist
