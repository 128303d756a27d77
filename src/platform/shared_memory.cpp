#include "platform/shared_memory.hpp"

#include <algorithm>
#include <array>
#include <future>

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "errors.hpp"
#include "limits.hpp"
#include "platform/files.hpp"
#include "platform/memory.hpp"
#include "platform/signals.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
// Linux's values are spelled out, since the old glibc headers that conda builds against lack them.
constexpr std::uint32_t xfs_magic = 0x58465342;
constexpr std::uint32_t overlay_magic = 0x794c7630;
constexpr unsigned cloexec_and_sealable = 0x1U | 0x2U;
constexpr int add_seals = 1033;
constexpr int no_shrink_grow_or_write = 0x2 | 0x4 | 0x8;

constexpr std::uint64_t stripe_size = 2 * huge_pages::size;
constexpr const char* cannot_write = "cannot write to shared memory";
} // namespace

memory_file::memory_file()
    : m_file(static_cast<int>(::syscall(SYS_memfd_create, "xeus-distributed", cloexec_and_sealable)),
             "cannot create shared memory")
{
}

memory_file::memory_file(const std::string& path)
    : m_file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot open shared memory"),
      m_size(fs::file_size(m_file.path()))
{
}

void memory_file::append(std::string_view bytes)
{
    if (bytes.size() < 2 * stripe_size)
    {
        write_at(m_size, bytes);
    }
    else
    {
        append_in_stripes(bytes);
    }
    m_size += bytes.size();
}

void memory_file::append_in_stripes(std::string_view bytes)
{
    const auto end = m_size + bytes.size();
    if (::ftruncate(m_file.get(), static_cast<off_t>(end)) != 0)
    {
        throw_errno(cannot_write);
    }
    std::atomic<std::uint64_t> next = m_size / stripe_size;
    const auto copy_stripes = [&]
    {
        for (auto stripe = next++; stripe * stripe_size < end; stripe = next++)
        {
            const auto from = std::max(stripe * stripe_size, m_size);
            const auto to = std::min((stripe + 1) * stripe_size, end);
            m_huge_pages.request(m_file.get(), from, to);
            write_at(from, bytes.substr(from - m_size, to - from));
        }
    };
    // Linux lets only one thread write to a file, but a second thread can clear new pages meanwhile.
    std::future<void> helper;
    if (m_huge_pages.are_worth_asking())
    {
        const signals_blocked for_the_new_thread;
        helper = std::async(std::launch::async | std::launch::deferred, copy_stripes);
    }
    copy_stripes();
    if (helper.valid())
    {
        helper.get();
    }
}

void memory_file::write_at(std::uint64_t offset, std::string_view bytes) const
{
    for (std::size_t done = 0; done < bytes.size();)
    {
        const auto rest = bytes.substr(done);
        const auto count = ::pwrite(m_file.get(), rest.data(), rest.size(), static_cast<off_t>(offset + done));
        if (count < 0 && errno != EINTR)
        {
            throw_errno(cannot_write);
        }
        done += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    }
}

void memory_file::seal() const
{
    if (::fcntl(m_file.get(), add_seals, no_shrink_grow_or_write) != 0)
    {
        throw_errno("cannot seal shared memory");
    }
}

std::string memory_file::path() const
{
    return fmt::format("/proc/{}/fd/{}", ::getpid(), m_file.get());
}

mapping::mapping(const std::string& path)
{
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot open shared memory");
    struct stat info{};
    if (::fstat(file.get(), &info) != 0)
    {
        throw_errno("cannot measure shared memory");
    }
    m_size = static_cast<std::size_t>(info.st_size);
    // mmap refuses a length of 0, so an empty file gets a page that nothing reads.
    void* address = ::mmap(nullptr, std::max<std::size_t>(m_size, 1), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
    if (address == MAP_FAILED)
    {
        throw_errno("cannot map shared memory");
    }
    m_data = static_cast<char*>(address);
}

mapping::~mapping()
{
    ::munmap(m_data, std::max<std::size_t>(m_size, 1));
}

std::shared_ptr<memory_file> copy_to_memory(std::string_view bytes)
{
    require_memory(bytes.size());
    auto copy = std::make_shared<memory_file>();
    copy->append(bytes);
    copy->seal();
    return copy;
}

std::shared_ptr<mapping> map_stored_file(const std::string& path)
{
    auto mapped = std::make_shared<mapping>(path);
    struct statfs disk{};
    // Only these are known to keep a file readable once it is deleted. Elsewhere, as on NFS or FUSE, that is SIGBUS.
    constexpr std::array<std::uint32_t, 5> local{EXT4_SUPER_MAGIC, xfs_magic, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                                                 overlay_magic};
    const bool is_local = ::statfs(path.c_str(), &disk) == 0 &&
                          std::ranges::find(local, static_cast<std::uint32_t>(disk.f_type)) != local.end();
    return is_local ? mapped : std::make_shared<mapping>(copy_to_memory(mapped->view())->path());
}

void require_memory(std::uint64_t bytes)
{
    constexpr auto too_small_to_matter = 4 * limits::mib;
    constexpr auto reserve = 128 * limits::mib;
    if (bytes < too_small_to_matter)
    {
        return;
    }
    if (const auto available = available_memory(); bytes + reserve > available)
    {
        throw usage_error(fmt::format("copying the data takes {}, and only {} of memory is free", format_bytes(bytes),
                                      format_bytes(available)));
    }
}
} // namespace xdist
