#include "templates/template_order.hpp"

#include <algorithm>
#include <array>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "platform/files.hpp"
#include "platform/local_socket.hpp"

namespace xdist
{
namespace
{
constexpr std::array<std::string_view, 9> variables_of_one_run{"MASTER_PORT",
                                                               "XEUS_DISTRIBUTED_SECOND_PORT",
                                                               "XEUS_DISTRIBUTED_FOLDER",
                                                               "TORCHELASTIC_RUN_ID",
                                                               "TORCHELASTIC_RESTART_COUNT",
                                                               "TORCHELASTIC_MAX_RESTARTS",
                                                               "TORCH_NCCL_ASYNC_ERROR_HANDLING",
                                                               "TORCH_NCCL_ENABLE_MONITORING",
                                                               "NCCL_RUNTIME_CONNECT"};

/// A socket's address is short, and a temp folder's name may be long.
descriptor at_short_address(const fs::path& path, descriptor (*open_socket)(const std::string&))
{
    const descriptor folder(::open(path.parent_path().c_str(), O_PATH | O_CLOEXEC), "cannot open a temp folder");
    return open_socket(fs::path(folder.path()) / path.filename());
}

/// Entries of `name=value` and a zero byte, as in an environment, which need not be text. An empty entry ends them.
std::string as_entries(const template_order& order)
{
    environment entries{{"followed", join(order.imports.followed, " ")},
                        {"wanted", join(order.imports.wanted, " ")},
                        {"sender", std::to_string(::getpid())},
                        {"outlives_kernel", order.outlives_kernel ? "yes" : ""},
                        {"of_one_run", fmt::format("{}", fmt::join(variables_of_one_run, " "))}};
    std::ranges::copy_if(order.variables, std::inserter(entries, entries.end()),
                         [](const auto& entry) { return is_set_after_fork(entry.first); });
    std::string bytes;
    for (const auto& [name, value] : entries)
    {
        bytes += fmt::format("{}={}{}", name, value, '\0');
    }
    return bytes + '\0';
}
} // namespace

bool is_set_after_fork(std::string_view name)
{
    return std::ranges::find(variables_of_one_run, name) != variables_of_one_run.end();
}

bool send_order(const std::string& path, const template_order& order, std::span<const int> descriptors)
{
    try
    {
        const auto link = at_short_address(path, connect_to_own_user);
        return link && send_descriptors(link, descriptors) && send_all(link, as_entries(order), 1s);
    }
    catch (const std::system_error&)
    {
        return false;
    }
}

descriptor listen_for_orders(const std::string& path)
{
    return at_short_address(path, listen_at);
}
} // namespace xdist
