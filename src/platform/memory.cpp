#include "platform/memory.hpp"

#include <algorithm>
#include <limits>

#include "platform/files.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
constexpr auto unlimited = std::numeric_limits<std::uint64_t>::max();

/// The number after `key` on the line that starts with it.
std::optional<std::uint64_t> number_in(const fs::path& file, const std::string& key = "")
{
    for (const auto& line : split(read_file(file), '\n'))
    {
        if (line.starts_with(key))
        {
            return to_integer(split(trim(line.substr(key.size())), ' ').front());
        }
    }
    return std::nullopt;
}

struct cgroup_layout
{
    const char* root;
    const char* limit;
    const char* usage;
    const char* cache;
    const char* events;
};
constexpr cgroup_layout version_1{.root = "/sys/fs/cgroup/memory",
                                  .limit = "memory.limit_in_bytes",
                                  .usage = "memory.usage_in_bytes",
                                  .cache = "total_",
                                  .events = "memory.oom_control"};
constexpr cgroup_layout version_2{
    .root = "/sys/fs/cgroup", .limit = "memory.max", .usage = "memory.current", .cache = "", .events = "memory.events"};

struct cgroup_chain
{
    cgroup_layout layout = version_2;
    std::vector<fs::path> folders;
};

/// This process's cgroup and then its ancestors, whose limits count too.
cgroup_chain memory_cgroups()
{
    cgroup_chain chain;
    fs::path own;
    for (const auto& line : split(read_file("/proc/self/cgroup"), '\n'))
    {
        const auto fields = split(line, ':');
        if (fields.size() != 3)
        {
            continue;
        }
        if (fields[1] == "memory")
        {
            chain.layout = version_1;
            own = fields[2];
            break;
        }
        if (fields[1].empty())
        {
            own = fields[2];
        }
    }
    for (own = own.relative_path(); !own.empty(); own = own.parent_path())
    {
        chain.folders.push_back(chain.layout.root / own);
    }
    chain.folders.emplace_back(chain.layout.root);
    return chain;
}
} // namespace

std::uint64_t available_memory()
{
    const auto free_kib = number_in("/proc/meminfo", "MemAvailable:");
    auto available = free_kib ? *free_kib * 1024 : unlimited;
    const auto [layout, folders] = memory_cgroups();
    for (const auto& folder : folders)
    {
        const auto limit = number_in(folder / layout.limit);
        const auto usage = number_in(folder / layout.usage);
        if (!limit || !usage)
        {
            continue;
        }
        const auto cached =
            number_in(folder / "memory.stat", fmt::format("{}inactive_file ", layout.cache)).value_or(0) +
            number_in(folder / "memory.stat", fmt::format("{}active_file ", layout.cache)).value_or(0);
        const auto held = *usage - std::min(cached, *usage);
        available = std::min(available, *limit - std::min(held, *limit));
    }
    return available;
}

std::uint64_t resident_memory(pid_t process)
{
    return number_in(fmt::format("/proc/{}/status", process), "VmRSS:").value_or(0) * 1024;
}

std::uint64_t out_of_memory_kills()
{
    const auto [layout, folders] = memory_cgroups();
    for (const auto& folder : folders)
    {
        if (const auto kills = number_in(folder / layout.events, "oom_kill "))
        {
            return *kills;
        }
    }
    return 0;
}
} // namespace xdist
