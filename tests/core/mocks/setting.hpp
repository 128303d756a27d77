#pragma once

#include <cstdlib>
#include <string>

/// Tests choose what a mock does through environment variables.
inline std::string setting(const char* name)
{
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
}
