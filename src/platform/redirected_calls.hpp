#pragma once

#include <map>
#include <set>
#include <string_view>

namespace xdist
{
/// Sends the calls that loaded libraries make to some of libc's functions to replacements, as `LD_PRELOAD` would have.
/// That variable is of no use in a notebook's kernel, which somebody else has started.
///
/// The library that has the replacements is left alone, so that they can call the real functions.
class redirected_calls
{
public:
    explicit redirected_calls(std::map<std::string_view, void*> replacements) : m_replacements(std::move(replacements))
    {
    }
    /// Covers the libraries that have been loaded since the last call. It is quick if there are none.
    void cover_new_libraries();

private:
    std::map<std::string_view, void*> m_replacements;
    std::set<const void*> m_covered;
    unsigned long long m_loads = 0;
    unsigned long long m_unloads = 0;
};
} // namespace xdist
