#include "platform/unchanged_memory.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <unistd.h>

namespace xdist
{
namespace
{
/// Linux's entry for each of `count` pages. Empty where they cannot be read.
std::vector<std::uint64_t> page_entries(std::uintptr_t first, std::size_t count)
{
    std::vector<std::uint64_t> entries(count);
    const auto size = count * sizeof(std::uint64_t);
    const int file = ::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    const auto got = ::pread(file, entries.data(), size, static_cast<off_t>(first * sizeof(std::uint64_t)));
    ::close(file);
    entries.resize(std::cmp_equal(got, size) ? count : 0);
    return entries;
}

bool is_own_copy(std::uint64_t page_entry)
{
    constexpr std::uint64_t present = 1ULL << 63U;
    constexpr std::uint64_t swapped = 1ULL << 62U;
    constexpr std::uint64_t of_file = 1ULL << 61U;
    return (page_entry & swapped) != 0 || (page_entry & (present | of_file)) == present;
}
} // namespace

bool is_unchanged(std::string_view used, std::string_view original)
{
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const auto start = std::bit_cast<std::uintptr_t>(used.data());
    const auto entries = page_entries(start / page, ((start + used.size() + page - 1) / page) - (start / page));
    // Some sandboxes make the entries up. This function's own stack shows whether a written page counts as one.
    const auto of_stack = page_entries(std::bit_cast<std::uintptr_t>(&entries) / page, 1);
    if (entries.empty() || of_stack.empty() || !is_own_copy(of_stack.front()))
    {
        return used == original;
    }
    for (std::size_t index = 0; index < entries.size(); ++index)
    {
        const auto from = std::max(start, ((start / page) + index) * page) - start;
        if (is_own_copy(entries[index]) && used.substr(from, page) != original.substr(from, page))
        {
            return false;
        }
    }
    return true;
}

std::uint64_t sum_of_words(std::string_view bytes)
{
    constexpr std::uint64_t odd_factor = 0x5851F42D4C957F2DULL;
    std::uint64_t sum = 0;
    for (std::uint64_t position = 0; position < bytes.size() / sizeof sum; ++position)
    {
        std::uint64_t word = 0;
        std::memcpy(&word, bytes.data() + (position * sizeof word), sizeof word);
        word += position * odd_factor;
        word = (word ^ (word >> 32U)) * odd_factor;
        word = (word ^ (word >> 32U)) * odd_factor;
        sum += word ^ (word >> 32U);
    }
    return sum;
}
} // namespace xdist
