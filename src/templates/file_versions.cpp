#include "templates/file_versions.hpp"

#include <sys/stat.h>

namespace xdist
{
std::uint64_t version_of_files(const strings& paths)
{
    std::vector<std::int64_t> facts;
    for (const auto& path : paths)
    {
        struct stat file{};
        ::stat(path.c_str(), &file);
        // The time of the last change would also move when an installer links the file into another environment.
        facts.insert(facts.end(),
                     {static_cast<std::int64_t>(file.st_ino), file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec});
    }
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(facts[0])});
}
} // namespace xdist
