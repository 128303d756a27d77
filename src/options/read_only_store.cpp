#include "options/read_only_store.hpp"

#include <algorithm>

#include <sys/stat.h>
#include <unistd.h>

namespace xdist
{
bool is_read_only_store(const fs::path& folder)
{
    struct stat info{};
    if (::stat(folder.c_str(), &info) != 0 || ((info.st_mode & S_IWUSR) != 0 && ::access(folder.c_str(), W_OK) == 0))
    {
        return false;
    }
    const auto is_run = [](const fs::directory_entry& inner)
    {
        std::error_code unreadable;
        return fs::exists(inner.path() / "job.json", unreadable);
    };
    return std::ranges::any_of(files_in(folder), is_run);
}

void settle_store(cell_options& options)
{
    if (options.store.empty() || !options.into.empty() || !is_read_only_store(options.store))
    {
        return;
    }
    const auto given = (fs::absolute(options.store) / "").lexically_normal().parent_path();
    const auto own = fs::current_path() / given.filename();
    const bool is_free = !fs::exists(own) || (fs::exists(own / ".lock") && !is_read_only_store(own));
    options.read_only_store = given;
    options.store = is_free ? own.string() : "";
}
} // namespace xdist
