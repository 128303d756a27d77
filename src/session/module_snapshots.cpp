#include "session/module_snapshots.hpp"

#include <algorithm>
#include <ctime>
#include <deque>
#include <set>

#include <sys/stat.h>
#include <unistd.h>

#include "limits.hpp"
#include "platform/files.hpp"

namespace xdist
{
namespace
{
struct folder_listing
{
    strings files;
    strings folders;
};

folder_listing python_files_and_folders_in(const std::string& folder, bool may_be_data)
{
    constexpr std::size_t entries_that_show_data = 100;
    constexpr std::size_t folders_that_show_data = 20;
    static const std::set<std::string_view> installed{"site-packages", "dist-packages", "node_modules", "__pycache__"};
    static const std::set<std::string_view> signs_of_environment{"pyvenv.cfg", "conda-meta"};
    folder_listing found;
    std::size_t entries = 0;
    std::error_code error;
    for (fs::directory_iterator at(folder, error), end; at != end; at.increment(error))
    {
        const std::string_view path = at->path().native();
        const auto name = path.substr(path.rfind('/') + 1);
        if (name.ends_with(".py") && !name.starts_with('.'))
        {
            found.files.emplace_back(path);
        }
        else if (!name.starts_with('.') && !installed.contains(name) && at->is_directory(error))
        {
            found.folders.emplace_back(path);
        }
        const bool is_data = found.files.empty() &&
                             (++entries > entries_that_show_data || found.folders.size() > folders_that_show_data);
        if (may_be_data && (is_data || signs_of_environment.contains(name)))
        {
            return {};
        }
    }
    std::ranges::sort(found.folders);
    return found;
}

/// Files nearest to a root come first, so that a limit drops the files least likely to be imported.
strings python_files_under(const strings& roots)
{
    strings files;
    std::set<std::string> seen;
    std::deque<std::string> importable(roots.begin(), roots.end());
    std::deque<std::string> others;
    for (std::size_t others_left = limits::plain_folders; files.size() < limits::module_files;)
    {
        const bool is_importable = !importable.empty();
        auto& queue = is_importable ? importable : others;
        if (queue.empty() || (!is_importable && others_left-- == 0))
        {
            break;
        }
        const auto folder = std::move(queue.front());
        queue.pop_front();
        const auto found =
            seen.insert(folder).second ? python_files_and_folders_in(folder, !is_importable) : folder_listing();
        files.insert(files.end(), found.files.begin(), found.files.end());
        for (const auto& inner : found.folders)
        {
            const bool is_package = is_importable && ::access((inner + "/__init__.py").c_str(), F_OK) == 0;
            (is_package ? importable : others).push_back(inner);
        }
    }
    files.resize(std::min(files.size(), limits::module_files));
    return files;
}
} // namespace

std::shared_ptr<memory_file> module_snapshots::take(const strings& roots)
{
    std::vector<std::pair<std::string, std::size_t>> files;
    std::string stamps;
    std::size_t room = limits::modules;
    // A file system's clock is coarse, so a file that was just written can change again and keep its time.
    const auto settled_before = std::time(nullptr) - 2;
    bool has_settled = true;
    for (auto& path : python_files_under(roots))
    {
        struct stat info{};
        if (::stat(path.c_str(), &info) == 0 && S_ISREG(info.st_mode) && std::cmp_less_equal(info.st_size, room))
        {
            room -= static_cast<std::size_t>(info.st_size);
            has_settled = has_settled && info.st_ctim.tv_sec < settled_before;
            stamps += path;
            for (const auto number : {static_cast<long>(info.st_ino), info.st_size, info.st_ctim.tv_sec})
            {
                stamps.append(1, '\0').append(std::to_string(number));
            }
            files.emplace_back(std::move(path), info.st_size);
        }
    }
    if (files.empty() || stamps != m_stamps)
    {
        std::string records;
        for (const auto& [path, size] : files)
        {
            // A file that cannot be read is left for the import to report.
            if (const auto content = read_file(path); !content.empty() || size == 0)
            {
                records.append(path).append(1, '\0').append(std::to_string(content.size())).append(1, '\0');
                records += content;
            }
        }
        m_last = records.empty() ? nullptr : copy_to_memory(records);
        m_stamps = has_settled ? stamps : "";
    }
    return m_last;
}
} // namespace xdist
