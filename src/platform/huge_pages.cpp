#include "platform/huge_pages.hpp"

#include <memory>

#include <sys/mman.h>
#include <unistd.h>

#include "platform/time.hpp"

namespace xdist
{
namespace
{
bool collapse_pages(int fd, std::uint64_t start, std::uint64_t size)
{
    // MADV_COLLAPSE, unlike a hint, works where shared memory gets no huge pages by default, as is usual.
    constexpr int collapse = 25;
    auto room = size + huge_pages::size;
    void* const reserved = ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved == MAP_FAILED)
    {
        return false;
    }
    void* aligned = reserved;
    std::align(huge_pages::size, size, aligned, room);
    // The mapping is private, or a fork in another thread could inherit it and keep the file from being sealed.
    bool given = ::mmap(aligned, size, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd, static_cast<off_t>(start)) != MAP_FAILED;
    // Linux only collapses a range that has a page.
    for (auto page = start; given && page < start + size; page += huge_pages::size)
    {
        given = ::pwrite(fd, "", 1, static_cast<off_t>(page)) == 1;
    }
    given = given && ::madvise(aligned, size, collapse) == 0;
    ::munmap(reserved, size + huge_pages::size);
    return given;
}
} // namespace

void huge_pages::request(int fd, std::uint64_t from, std::uint64_t to)
{
    // What one huge page's memory costs in small pages, from the first write until it is freed.
    constexpr std::int64_t microseconds_for_small_pages = 2000;
    const auto start = (from + size - 1) / size * size;
    const auto count = (to - std::min(start, to)) / size;
    if (count == 0 || !are_worth_asking())
    {
        return;
    }
    const auto began = clock::now();
    if (!collapse_pages(fd, start, count * size))
    {
        m_microseconds_saved = 0;
        return;
    }
    m_microseconds_saved +=
        (static_cast<std::int64_t>(count) * microseconds_for_small_pages) - ((clock::now() - began) / 1us);
}
} // namespace xdist
