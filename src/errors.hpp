#pragma once

#include <functional>
#include <stdexcept>

namespace xdist
{
/// The user asked for something that cannot be done.
class usage_error : public std::runtime_error
{
public:
    using std::runtime_error::runtime_error;
};

/// A peer sent bytes that are not a message.
class protocol_error : public std::runtime_error
{
public:
    using std::runtime_error::runtime_error;
};

inline void ignoring_errors(const std::function<void()>& action) noexcept
{
    try
    {
        action();
    }
    catch (const std::exception&)
    {
        return;
    }
}
} // namespace xdist
