#include "store/presence.hpp"

#include <atomic>
#include <csignal>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "platform/network.hpp"

namespace xdist
{
namespace
{
constexpr auto touch_every = 1s;

std::string new_presence_name(std::string_view role)
{
    static std::atomic<int> count;
    return fmt::format("{}@{}@{}@{}", role, host_name(), ::getpid(), ++count);
}
} // namespace

presence::presence(const fs::path& folder, std::string_view role)
    : m_path(folder / new_presence_name(role)),
      m_file(::open(m_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), "cannot write a save")
{
    // Where locks work, this one also speaks for a process that is frozen.
    ::flock(m_file.get(), LOCK_EX | LOCK_NB);
    m_toucher = std::thread(
        [this]
        {
            sigset_t all;
            ::sigfillset(&all);
            ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
            while (!wait_readable(m_is_over.get(), clock::now() + touch_every))
            {
                ::futimens(m_file.get(), nullptr);
            }
        });
}

presence::~presence()
{
    m_is_over.set();
    m_toucher.join();
    ::unlink(m_path.c_str());
}

bool is_present(const fs::path& file, clock::duration patience)
{
    // Opening the file also makes NFS ask its server for the time.
    const int fd = ::open(file.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0)
    {
        return errno != ENOENT;
    }
    const descriptor opened(fd, "");
    if (::flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    {
        return true;
    }
    const auto words = split(file.filename().string(), '@');
    if (words.size() == 4 && words[1] == host_name() && !fs::exists(fs::path("/proc") / words[2]))
    {
        return false;
    }
    std::error_code gone;
    return fs::last_write_time(opened.path(), gone) > fs::file_time_type::clock::now() - patience;
}

std::vector<fs::path> files_of_role(const fs::path& folder, std::string_view role)
{
    std::vector<fs::path> files;
    for (const auto& file : files_in(folder))
    {
        if (file.path().filename().string().starts_with(role))
        {
            files.push_back(file.path());
        }
    }
    return files;
}
} // namespace xdist
