#include "reads/read_log.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "platform/redirected_calls.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t claim_slots = 2 * read_log::most_files;

/// What stands before each path in the file of notes.
struct note_header
{
    std::size_t path_size;
    std::int64_t size;
    std::int64_t changed_at_ns;
    std::uint64_t digest;
    bool is_writable;
};

// The replacements of libc's functions can reach nothing but globals. They take no lock, since a fork would keep it.
std::atomic<read_log*> latest_log;
std::atomic<int> threads_taking_notes;

template <class Use>
void with_latest_log(const Use& use)
{
    if (latest_log.load() != nullptr)
    {
        ++threads_taking_notes;
        if (read_log* log = latest_log)
        {
            use(*log);
        }
        --threads_taking_notes;
    }
}

void note_in_latest_log(const char* path, int flags)
{
    with_latest_log([&](read_log& log) { log.note(path, flags); });
}

void note_rewrite(const char* path)
{
    with_latest_log([&](read_log& log) { log.rewrites.note(path); });
}

int open_and_note(const char* path, int flags, mode_t mode)
{
    if ((flags & O_TRUNC) != 0)
    {
        note_rewrite(path);
    }
    const int file = ::open(path, flags, mode);
    if (file >= 0)
    {
        note_in_latest_log(path, flags);
    }
    return file;
}

std::FILE* fopen_and_note(const char* path, const char* mode)
{
    if (*mode == 'w')
    {
        note_rewrite(path);
    }
    std::FILE* file = std::fopen(path, mode);
    if (file != nullptr)
    {
        note_in_latest_log(path, ::fcntl(::fileno(file), F_GETFL));
    }
    return file;
}

DIR* opendir_and_note(const char* path)
{
    DIR* folder = ::opendir(path);
    if (folder != nullptr)
    {
        note_in_latest_log(path, O_RDONLY);
    }
    return folder;
}

std::int64_t time_of_day_ns()
{
    return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::shared_ptr<std::uint64_t[]> zeros_shared_with_forks(std::size_t count)
{
    const auto size = count * sizeof(std::uint64_t);
    void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
    {
        throw_errno("map memory for the list of files");
    }
    return {static_cast<std::uint64_t*>(memory), [size](std::uint64_t* start) { ::munmap(start, size); }};
}

std::string read_at(const descriptor& file, std::int64_t offset, std::int64_t most)
{
    std::string bytes(static_cast<std::size_t>(most), '\0');
    const auto size = ::pread(file.get(), bytes.data(), bytes.size(), offset);
    if (size < 0)
    {
        throw_errno("read a file");
    }
    bytes.resize(static_cast<std::size_t>(size));
    return bytes;
}
} // namespace

std::uint64_t digest_of_file(const std::string& path)
{
    constexpr std::int64_t piece = 1 << 20;
    constexpr std::int64_t most_pieces = 32;
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open " + path);
    const std::int64_t size = ::lseek(file.get(), 0, SEEK_END);
    auto digest = ~static_cast<std::uint64_t>(size);
    for (std::int64_t start = 0; start < size; start += std::max(piece, size / most_pieces))
    {
        const auto bytes = read_at(file, start, std::min(piece, size - start));
        digest = XXH3_64bits_withSeed(bytes.data(), bytes.size(), digest);
    }
    return digest;
}

read_log::read_log(std::vector<std::string> ignored)
    : m_ignored(std::move(ignored)), m_began_at_ns(time_of_day_ns()),
      m_notes(static_cast<int>(::syscall(SYS_memfd_create, "reads", 1U /*MFD_CLOEXEC*/)), "make the list of files"),
      m_claims(zeros_shared_with_forks(1 + claim_slots)), m_outer(latest_log), m_owner(::getpid())
{
    ::fcntl(m_notes.get(), F_SETFL, O_APPEND);
    for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd"))
    {
        std::error_code closed;
        const auto target = std::filesystem::read_symlink(link, closed);
        // A file that is kept open for writing is some record, such as the kernel's history.
        const int flags = ::fcntl(std::stoi(link.path().filename()), F_GETFL);
        if (target.is_absolute() && (flags & O_ACCMODE) == O_RDONLY)
        {
            note(target.c_str(), flags);
        }
    }
    latest_log = this;
    cover_new_libraries();
}

void read_log::cover_new_libraries()
{
    // Large-file and fortified builds call the same functions by other names.
    static redirected_calls calls({{"open", reinterpret_cast<void*>(&open_and_note)},
                                   {"open64", reinterpret_cast<void*>(&open_and_note)},
                                   {"__open_2", reinterpret_cast<void*>(&open_and_note)},
                                   {"__open64_2", reinterpret_cast<void*>(&open_and_note)},
                                   {"fopen", reinterpret_cast<void*>(&fopen_and_note)},
                                   {"fopen64", reinterpret_cast<void*>(&fopen_and_note)},
                                   {"opendir", reinterpret_cast<void*>(&opendir_and_note)}});
    if (latest_log.load() != nullptr)
    {
        calls.cover_new_libraries();
    }
}

void read_log::close()
{
    if (!m_notes)
    {
        return;
    }
    read_log* later = this;
    if (!latest_log.compare_exchange_strong(later, m_outer))
    {
        while (later->m_outer != this)
        {
            later = later->m_outer;
        }
        later->m_outer = m_outer;
    }
    // A fork has the count of its parent's threads, but not the threads.
    while (threads_taking_notes > 0 && ::getpid() == m_owner)
    {
        std::this_thread::yield();
    }
    m_notes.close();
    m_claims.reset();
}

void read_log::note(const char* opened, int flags) noexcept
{
    const int errno_before = errno;
    try
    {
        const std::string path = std::filesystem::absolute(opened).lexically_normal();
        const int access = flags & O_ACCMODE;
        if (access != O_RDONLY && std::this_thread::get_id() == m_thread && ::getpid() == m_owner)
        {
            m_written.insert(path);
        }
        if (access != O_WRONLY && (flags & (O_APPEND | O_PATH | O_DIRECTORY)) == 0)
        {
            add(path, access == O_RDWR);
        }
    }
    catch (const std::exception&) // NOLINT(bugprone-empty-catch)
    {
        // The caller is a library that has opened its file, and expects no exception.
    }
    errno = errno_before;
}

void read_log::add(const std::string& path, bool is_writable)
{
    if (std::ranges::any_of(m_ignored, [&](const std::string& start) { return path.starts_with(start); }) ||
        !claim(path))
    {
        return;
    }
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0 || (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)))
    {
        return;
    }
    const std::int64_t changed_at_ns = (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec;
    if (S_ISREG(status.st_mode) && changed_at_ns >= m_began_at_ns && changed_at_ns <= time_of_day_ns())
    {
        return;
    }
    const note_header header{path.size(), status.st_size, changed_at_ns,
                             S_ISREG(status.st_mode) ? digest_of_file(path) : 0, is_writable};
    write_all(m_notes.get(), std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + path, "note a file");
}

bool read_log::claim(const std::string& path)
{
    std::atomic_ref count(m_claims[0]);
    const std::uint64_t hash = XXH3_64bits(path.data(), path.size()) | 1U;
    for (auto slot = hash / 2 % claim_slots; count < most_files; slot = (slot + 1) % claim_slots)
    {
        std::uint64_t found = 0;
        if (std::atomic_ref(m_claims.get()[1 + slot]).compare_exchange_strong(found, hash))
        {
            ++count;
            return true;
        }
        if (found == hash)
        {
            break;
        }
    }
    return false;
}

std::vector<noted_file> read_log::take()
{
    const auto notes = read_at(m_notes, m_taken, ::lseek(m_notes.get(), 0, SEEK_END) - m_taken);
    std::vector<noted_file> files;
    note_header header{};
    for (std::string_view rest = notes; rest.size() >= sizeof(header);)
    {
        std::memcpy(&header, rest.data(), sizeof(header));
        const auto size = sizeof(header) + header.path_size;
        if (size > rest.size())
        {
            break;
        }
        files.push_back({std::string(rest.substr(sizeof(header), header.path_size)), header.size, header.changed_at_ns,
                         header.digest, header.is_writable});
        rest.remove_prefix(size);
        m_taken += static_cast<std::int64_t>(size);
    }
    return files;
}
} // namespace xdist
