#include "platform/files.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "platform/descriptor.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
descriptor store(const fs::path& path, std::string_view bytes, int mode)
{
    const auto action = "cannot write " + path.string();
    descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | mode, 0600), action);
    write_all(file.get(), bytes, action);
    return file;
}
} // namespace

std::string read_file(const fs::path& path)
{
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

void write_file(const fs::path& path, std::string_view bytes)
{
    store(path, bytes, O_TRUNC);
}

void append_file(const fs::path& path, std::string_view bytes)
{
    store(path, bytes, O_APPEND);
}

void write_atomically(const fs::path& path, std::string_view bytes)
{
    const auto partial = path.parent_path() / fmt::format(".{}.{}", path.filename().string(), ::syscall(SYS_gettid));
    try
    {
        if (::fsync(store(partial, bytes, O_TRUNC).get()) != 0)
        {
            throw_errno("cannot write " + path.string());
        }
        fs::rename(partial, path);
    }
    catch (const std::system_error&)
    {
        // On a full disk, the partial file must not keep the room that it took.
        ::unlink(partial.c_str());
        throw;
    }
}

std::vector<fs::directory_entry> files_in(const fs::path& folder)
{
    std::error_code missing;
    return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

fs::path make_private_folder(const fs::path& parent)
{
    auto name = (fs::absolute(parent) / "xdist-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr)
    {
        throw_errno("cannot write to the temp folder " + parent.string() + " (set TMPDIR to another)");
    }
    return name;
}

void remove_folder(const fs::path& folder) noexcept
{
    // When the kernel dies, a job's guard and the temp folder's guard both remove files, and can trip each other.
    for (int attempt = 0; attempt < 10; ++attempt)
    {
        std::error_code error;
        // Reading a folder takes a descriptor, and a job may have failed to start for want of one.
        fs::remove(folder, error);
        fs::remove_all(folder, error);
        if (!error && !fs::exists(folder, error))
        {
            return;
        }
    }
}

fs::path own_executable()
{
    return fs::read_symlink("/proc/self/exe");
}
} // namespace xdist
