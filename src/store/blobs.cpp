#include "store/blobs.hpp"

#include <thread>

#include <fcntl.h>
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

/// The right to write a large blob, so that its peers wait instead of each writing a copy. The file names the writer.
class claim
{
public:
    /// Waits until the blob exists, or this writer has the claim, or the writer that has it shows no sign of life.
    claim(const fs::path& whole, const presence& writer, const std::function<void()>& still_working)
    {
        const auto path = whole.parent_path() / (".claim-" + whole.filename().string());
        std::pair<std::string, fs::file_time_type> last_sign;
        for (auto seen_at = clock::now(); !fs::exists(whole) && clock::now() < seen_at + patience_with_other_writer;
             std::this_thread::sleep_for(1ms))
        {
            const int fd = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
            if (fd >= 0 || errno != EEXIST)
            {
                const descriptor file(fd, cannot_save);
                m_held.emplace(path);
                write_all(file.get(), writer.path().filename().string(), cannot_save);
                return;
            }
            // The blob's own size tells nothing, since on NFS it stands still while a close flushes the file.
            const auto name = read_file(path);
            const auto owner = writer.path().parent_path() / name;
            if (!name.empty() && !is_present(owner, patience_with_other_writer))
            {
                return;
            }
            std::error_code gone;
            if (std::pair sign(name, fs::last_write_time(owner, gone)); !name.empty() && sign != last_sign)
            {
                last_sign = std::move(sign);
                seen_at = clock::now();
                still_working();
            }
        }
    }

private:
    std::optional<owned_folder> m_held;
};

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

std::optional<std::string> try_to_put(const fs::path& folder, std::string_view bytes, const presence& writer,
                                      const std::function<void()>& still_working)
{
    auto name = blob_name_of(bytes);
    std::optional<claim> claimed;
    if (bytes.size() >= limits::mib)
    {
        claimed.emplace(folder / name, writer, still_working);
    }
    if (fs::exists(folder / name))
    {
        return name;
    }
    const auto partial = folder / (".part-" + writer.path().filename().string());
    const descriptor file(::open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), cannot_save);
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

std::string put_blob(const fs::path& folder, std::string_view bytes, const presence& writer,
                     const std::function<void()>& still_working)
{
    auto name = try_to_put(folder, bytes, writer, still_working);
    while (!name)
    {
        name = try_to_put(folder, std::string(bytes), writer, still_working);
    }
    return *name;
}

std::shared_ptr<mapping> map_blob(const fs::path& folder, const std::string& name)
{
    std::error_code missing;
    if ((fs::file_size(folder / name, missing) == 0 && name != blob_name_of("")) || missing)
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
