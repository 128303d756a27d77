#include "store/blobs.hpp"

#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

// The library is compiled in, so that nothing has to ship it.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "limits.hpp"
#include "platform/descriptor.hpp"
#include "text/strings.hpp"

namespace xdist
{
namespace
{
constexpr auto patience_with_other_writer = 5s;
constexpr std::size_t piece_size = 32 * limits::mib;
constexpr const char* cannot_save = "cannot write a save";

std::uintmax_t size_of(const descriptor& file)
{
    struct stat info{};
    return ::fstat(file.get(), &info) == 0 ? static_cast<std::uintmax_t>(info.st_size) : 0;
}

/// Locks `partial`, or else waits for the rank that has. Returns a closed descriptor once `whole` exists.
descriptor claim(fs::path& partial, const fs::path& whole, const std::function<void()>& still_working)
{
    std::uintmax_t size_seen = 0;
    for (auto grew_at = clock::now(); !fs::exists(whole); std::this_thread::sleep_for(1ms))
    {
        descriptor file(::open(partial.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), cannot_save);
        const bool is_locked = ::flock(file.get(), LOCK_EX | LOCK_NB) == 0;
        const bool has_no_locks = !is_locked && errno != EWOULDBLOCK;
        if (is_locked && fs::exists(whole))
        {
            ::unlink(partial.c_str());
            break;
        }
        if (std::error_code gone; is_locked && fs::equivalent(file.path(), partial, gone))
        {
            return file;
        }
        if (const auto size = size_of(file); size != size_seen)
        {
            size_seen = size;
            grew_at = clock::now();
            still_working();
        }
        if (has_no_locks || clock::now() > grew_at + patience_with_other_writer)
        {
            partial += fmt::format(".{}.{}", ::getpid(), clock::now().time_since_epoch().count());
            return {::open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), cannot_save};
        }
    }
    return {};
}

/// Returns false if the bytes changed meanwhile, as they can in a rank that is saved while its threads run.
bool write_unless_changed(const descriptor& file, std::string_view bytes, const std::string& name,
                          const std::function<void()>& still_working)
{
    for (std::size_t offset = 0; offset < bytes.size(); offset += piece_size)
    {
        const auto piece = bytes.substr(offset, piece_size);
        write_all(file.get(), piece, cannot_save);
        // The disk then works while the next piece is copied.
        ::sync_file_range(file.get(), static_cast<off_t>(offset), static_cast<off_t>(piece.size()),
                          SYNC_FILE_RANGE_WRITE);
        still_working();
    }
    return blob_name_of(bytes) == name;
}

std::optional<std::string> try_to_put(const fs::path& folder, std::string_view bytes,
                                      const std::function<void()>& still_working)
{
    auto name = blob_name_of(bytes);
    auto partial = folder / (".part-" + name);
    const auto file = claim(partial, folder / name, still_working);
    if (!file)
    {
        return name;
    }
    try
    {
        if (write_unless_changed(file, bytes, name, still_working))
        {
            // NFS reports a full quota only as a descriptor is closed, and no peer may take the blob for whole before.
            if (::close(::dup(file.get())) != 0)
            {
                throw_errno(cannot_save);
            }
            fs::rename(partial, folder / name);
            return name;
        }
        ::unlink(partial.c_str());
        return std::nullopt;
    }
    catch (...)
    {
        // On a full disk, the partial file must not keep the room that it took.
        ::unlink(partial.c_str());
        throw;
    }
}
} // namespace

std::string blob_name_of(std::string_view bytes)
{
    const auto hash = XXH3_128bits(bytes.data(), bytes.size());
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string put_blob(const fs::path& folder, std::string_view bytes, const std::function<void()>& still_working)
{
    auto name = try_to_put(folder, bytes, still_working);
    while (!name)
    {
        name = try_to_put(folder, std::string(bytes), still_working);
    }
    return *name;
}

std::shared_ptr<mapping> map_blob(const fs::path& folder, const std::string& name)
{
    std::error_code missing;
    if (fs::file_size(folder / name, missing) == 0 || missing)
    {
        throw std::runtime_error(missing ? missing.message() : "it is empty");
    }
    auto blob = map_stored_file(folder / name);
    if (blob_name_of(blob->view()) != name)
    {
        throw std::runtime_error("it does not match its checksum");
    }
    return blob;
}
} // namespace xdist
