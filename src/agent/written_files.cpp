#include "agent/written_files.hpp"

#include <set>

#include "text/strings.hpp"

namespace xdist
{
namespace
{
void keep_written_files(const fs::path& folder)
{
    const auto lines = split(read_file(folder / "sent"), '\n');
    if (lines.size() < 2 || !fs::exists(folder / "modules"))
    {
        return;
    }
    const std::set sent(lines.begin() + 1, lines.end());
    const auto sent_at = fs::last_write_time(folder / "sent");
    std::vector<fs::path> written;
    for (const auto& entry : fs::recursive_directory_iterator(folder / "modules"))
    {
        const auto name = entry.path().lexically_relative(folder / "modules");
        const bool is_cache = entry.path().parent_path().filename() == "__pycache__";
        if (entry.is_regular_file() && !is_cache && (!sent.contains(name) || entry.last_write_time() > sent_at))
        {
            written.push_back(name);
        }
    }
    const fs::path place = lines.front();
    for (const auto& name : written)
    {
        fs::create_directories((place / name).parent_path());
        fs::permissions(place, fs::perms::owner_all);
        std::error_code other_disk;
        fs::rename(folder / "modules" / name, place / name, other_disk);
        if (other_disk)
        {
            fs::copy_file(folder / "modules" / name, place / name, fs::copy_options::overwrite_existing);
        }
    }
}
} // namespace

void remove_job_folder(const fs::path& folder) noexcept
{
    try
    {
        keep_written_files(folder);
        remove_folder(folder);
    }
    catch (const std::exception&)
    {
        // Files that could not be moved are better left in the temp folder than deleted.
        return;
    }
}
} // namespace xdist
