#pragma once

#include <stdexcept>
#include <vector>

#include "text/strings.hpp"

namespace xdist
{
/// Small whole numbers, so that their sum is exact in any order. The numbers differ by rank and by position, so a
/// missing rank or a misplaced block changes the sum.
inline std::vector<float> test_pattern(int rank, std::size_t count)
{
    std::vector<float> values(count);
    for (std::size_t index = 0; index < count; ++index)
    {
        values[index] = static_cast<float>((index % 251) + 1 + static_cast<std::size_t>(rank % 7));
    }
    return values;
}

inline void verify_sum(const std::vector<float>& sum, int ranks)
{
    std::size_t offsets = 0;
    for (int rank = 0; rank < ranks; ++rank)
    {
        offsets += static_cast<std::size_t>(rank % 7);
    }
    for (std::size_t index = 0; index < sum.size(); ++index)
    {
        if (const auto expected = static_cast<float>((((index % 251) + 1) * static_cast<std::size_t>(ranks)) + offsets);
            sum[index] != expected)
        {
            throw std::runtime_error(
                fmt::format("the all-reduce gave {} at index {} where {} is right", sum[index], index, expected));
        }
    }
}
} // namespace xdist
