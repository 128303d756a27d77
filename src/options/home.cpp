#include "options/home.hpp"

#include <algorithm>
#include <array>

#include <pwd.h>
#include <unistd.h>

#include "errors.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
/// An empty `user` means this process's user.
std::string home_of(const std::string& user)
{
    if (const auto home = lookup(own_environment(), "HOME"); home && user.empty())
    {
        return *home;
    }
    passwd entry{};
    passwd* found = nullptr;
    std::array<char, 16384> room{};
    if (user.empty())
    {
        ::getpwuid_r(::getuid(), &entry, room.data(), room.size(), &found);
    }
    else
    {
        ::getpwnam_r(user.c_str(), &entry, room.data(), room.size(), &found);
    }
    if (found == nullptr)
    {
        throw usage_error(
            fmt::format("~{} is no user's home; for a name that starts with ~, put ./ in front", shorten(user, 60)));
    }
    return found->pw_dir;
}
} // namespace

std::string path_with_home(const std::string& path)
{
    const auto end = std::min(path.find('/'), path.size());
    return path.starts_with('~') ? home_of(path.substr(1, end - 1)) + path.substr(end) : path;
}

std::string text_with_home(const std::string& text)
{
    std::string filled;
    for (std::size_t at = 0; at < text.size(); ++at)
    {
        // In host:~/data, the home is that host's.
        const bool is_in_list = at > 0 && text[at - 1] == ':' && filled.find('/') != std::string::npos;
        const bool may_begin_path = at == 0 || text[at - 1] == '=' || is_in_list;
        filled += may_begin_path && text.compare(at, 2, "~/") == 0 ? home_of("") : std::string(1, text[at]);
    }
    return filled;
}

void fill_in_homes(cell_options& options)
{
    options.logs = path_with_home(options.logs);
    options.profile = path_with_home(options.profile);
    options.accelerate = path_with_home(options.accelerate);
    options.store = path_with_home(options.store);
    if (!options.hosts.empty() || !options.ray.empty())
    {
        return;
    }
    options.python = path_with_home(options.python);
    std::ranges::transform(options.args, options.args.begin(), text_with_home);
    std::ranges::transform(options.slurm, options.slurm.begin(), text_with_home);
    for (auto& [name, value] : options.env)
    {
        value = value == "~" ? home_of("") : text_with_home(value);
    }
}
} // namespace xdist
