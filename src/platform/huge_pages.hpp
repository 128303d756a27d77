#pragma once

#include <atomic>
#include <cstdint>

namespace xdist
{
/// Gets huge pages for one in-memory file, for as long as they pay. Huge pages are several times quicker to fill, map
/// and free, unless Linux has to make room for them or a virtual machine has to fetch them from its host.
class huge_pages
{
public:
    static constexpr std::uint64_t size = 2 << 20;

    /// Asks for the whole huge pages between two offsets, where the file is still empty. Any thread may call.
    void request(int fd, std::uint64_t from, std::uint64_t to);
    /// False once huge pages have been slow or refused, as they are before Linux 6.1.
    bool are_worth_asking() const { return m_microseconds_saved > 0; }

private:
    /// The balance starts with enough to ride out one delay.
    std::atomic<std::int64_t> m_microseconds_saved = 20'000;
};
} // namespace xdist
