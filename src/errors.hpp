#pragma once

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
} // namespace xdist
