#include "platform/process.hpp"

#include <cerrno>
#include <csignal>
#include <thread>

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "platform/descriptor.hpp"
#include "platform/files.hpp"

namespace xdist
{
namespace
{
std::vector<char*> c_array(strings& words)
{
    std::vector<char*> pointers;
    for (auto& word : words)
    {
        pointers.push_back(word.data());
    }
    pointers.push_back(nullptr);
    return pointers;
}

exit_status decode(pid_t pid, int status)
{
    return {.pid = pid,
            .code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
            .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
}

std::vector<pid_t> own_children()
{
    std::vector<pid_t> children;
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator("/proc", ignored))
    {
        const auto pid = to_integer(entry.path().filename().native());
        const auto stat = pid ? read_file(entry.path() / "stat") : "";
        // The name in brackets may hold anything; the state and the parent follow it.
        const auto fields = split(std::string_view(stat).substr(stat.rfind(')') + 1), ' ');
        if (pid && fields.size() > 2 && to_integer(fields[2]) == ::getpid())
        {
            children.push_back(static_cast<pid_t>(*pid));
        }
    }
    return children;
}
} // namespace

pid_t spawn(const strings& command, const environment& variables, const std::vector<int>& descriptors, leads what)
{
    // The copies get numbers above the targets, so that placing one cannot overwrite another.
    std::vector<descriptor> sources;
    const descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC), "cannot open /dev/null");
    sources.reserve(descriptors.size());
    for (const int fd : descriptors)
    {
        sources.emplace_back(::fcntl(fd < 0 ? nothing.get() : fd, F_DUPFD_CLOEXEC, descriptors.size()),
                             "cannot copy a descriptor");
    }
    strings words = command;
    strings entries;
    for (const auto& [name, value] : variables)
    {
        entries.push_back(fmt::format("{}={}", name, value));
    }

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (std::size_t target = 0; target < sources.size(); ++target)
    {
        posix_spawn_file_actions_adddup2(&actions, sources[target].get(), static_cast<int>(target));
    }
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    constexpr short default_signals = POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF;
    // The value of POSIX_SPAWN_SETSID, which glibc refuses before 2.26.
    constexpr short new_session = 0x80;
    if (what == leads::group || posix_spawnattr_setflags(&attributes, default_signals | new_session) != 0)
    {
        posix_spawnattr_setflags(&attributes, default_signals | POSIX_SPAWN_SETPGROUP);
    }

    pid_t pid = 0;
    const int error =
        ::posix_spawn(&pid, words.at(0).c_str(), &actions, &attributes, c_array(words).data(), c_array(entries).data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0)
    {
        throw std::system_error(error, std::generic_category(), "cannot run " + command[0]);
    }
    return pid;
}

std::optional<exit_status> reap_any()
{
    int status = 0;
    const pid_t pid = ::waitpid(-1, &status, WNOHANG);
    return pid > 0 ? std::optional(decode(pid, status)) : std::nullopt;
}

exit_status wait_for(pid_t child)
{
    int status = 0;
    while (::waitpid(child, &status, 0) < 0 && errno == EINTR)
    {
    }
    return decode(child, status);
}

void adopt_orphans()
{
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void kill_descendants()
{
    // A moment's grace lets Python's resource tracker, which ignores SIGTERM, remove a dead rank's semaphores.
    const auto grace_ends = clock::now() + 300ms;
    while (::waitpid(-1, nullptr, WNOHANG) >= 0 && clock::now() < grace_ends)
    {
        for (const pid_t child : own_children())
        {
            ::kill(child, SIGTERM);
        }
        std::this_thread::sleep_for(2ms);
        while (reap_any())
        {
        }
    }
    // Each round's victims leave their children to us. An unreaped child's pid cannot be reused.
    while (::waitpid(-1, nullptr, WNOHANG) >= 0)
    {
        auto children = own_children();
        std::erase_if(children, [](pid_t child) { return ::kill(child, SIGKILL) != 0; });
        if (children.empty())
        {
            return;
        }
        for (const pid_t child : children)
        {
            wait_for(child);
        }
    }
}

std::string inherited_state()
{
    std::error_code ignored;
    struct stat here{};
    ::stat(".", &here);
    auto state = fmt::format("{} {} {}{}", fs::current_path(ignored).string(), here.st_ino,
                             ::getpriority(PRIO_PROCESS, 0), read_file("/proc/self/limits"));
    for (const auto& line : split(read_file("/proc/thread-self/status"), '\n'))
    {
        for (const char* field : {"Umask:", "Uid:", "Gid:", "Groups:", "Cpus_allowed:"})
        {
            state += line.starts_with(field) ? line : "";
        }
    }
    return state;
}

int usable_cpus()
{
    cpu_set_t allowed;
    return ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
}

std::optional<std::string> find_program(const std::string& name, const environment& variables)
{
    for (const auto& folder : split(lookup(variables, "PATH").value_or(""), ':'))
    {
        if (const auto path = fs::path(folder) / name; ::access(path.c_str(), X_OK) == 0)
        {
            return path.string();
        }
    }
    return std::nullopt;
}

std::string output_of(const strings& command, const environment& variables, time_point deadline)
{
    auto pipe = make_output_pipe();
    const pid_t child = spawn(command, variables, {-1, pipe.theirs.get(), -1});
    pipe.theirs.close();
    std::string text;
    while (pipe.ours && wait_readable(pipe.ours.get(), deadline))
    {
        read_waiting(pipe.ours, text);
    }
    ::kill(-child, SIGKILL);
    wait_for(child);
    return text;
}
} // namespace xdist
