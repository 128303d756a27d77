#include "platform/environment.hpp"

#include <string_view>

#include <unistd.h>

namespace xdist
{
environment own_environment()
{
    environment variables;
    for (char** entry = environ; *entry != nullptr; ++entry)
    {
        const std::string_view text(*entry);
        if (const auto equals = text.find('='); equals != std::string_view::npos)
        {
            variables.emplace(text.substr(0, equals), text.substr(equals + 1));
        }
    }
    return variables;
}

std::optional<std::string> lookup(const environment& variables, const std::string& name)
{
    const auto found = variables.find(name);
    return found == variables.end() ? std::nullopt : std::optional(found->second);
}

environment with_overrides(const environment& base, environment overrides)
{
    overrides.insert(base.begin(), base.end());
    return overrides;
}

std::string temp_folder(const environment& variables)
{
    auto folder = lookup(variables, "TMPDIR").value_or("");
    return folder.empty() ? "/tmp" : folder;
}
} // namespace xdist
