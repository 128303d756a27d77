#include "platform/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "errors.hpp"
#include "limits.hpp"
#include "platform/memory.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
// Linux's values. The old glibc headers that conda builds against lack them.
constexpr unsigned cloexec_and_sealable = 0x1U | 0x2U;
constexpr int add_seals = 1033;
constexpr int no_shrink_grow_or_write = 0x2 | 0x4 | 0x8;
} // namespace

memory_file::memory_file()
    : m_file(static_cast<int>(::syscall(SYS_memfd_create, "xeus-distributed", cloexec_and_sealable)),
             "cannot create shared memory")
{
}

void memory_file::append(std::string_view bytes)
{
    write_all(m_file.get(), bytes, "cannot write to shared memory");
    m_size += bytes.size();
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
    return concat("/proc/", ::getpid(), "/fd/", m_file.get());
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
    void* address = ::mmap(nullptr, m_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
    if (address == MAP_FAILED)
    {
        throw_errno("cannot map shared memory");
    }
    m_data = static_cast<char*>(address);
}

mapping::~mapping()
{
    ::munmap(m_data, m_size);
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
        throw usage_error(concat("copying the data takes ", format_bytes(bytes), ", and only ", format_bytes(available),
                                 " of memory is free"));
    }
}
} // namespace xdist
