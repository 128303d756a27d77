#pragma once

#include <cstring>
#include <string_view>
#include <vector>

namespace xdist
{
/// The numbers that Python's `array("d")` wrote. The bytes need not be aligned.
inline std::vector<double> doubles_in(std::string_view bytes)
{
    std::vector<double> numbers(bytes.size() / sizeof(double));
    if (!numbers.empty())
    {
        std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(double));
    }
    return numbers;
}
} // namespace xdist
