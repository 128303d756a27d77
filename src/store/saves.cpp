#include "store/saves.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/blobs.hpp"
#include "store/record.hpp"

namespace xdist
{
namespace
{
constexpr std::string_view save_prefix = "save.";

struct blob_list
{
    strings blobs;
    XDIST_MESSAGE("blobs", blobs)
};

std::vector<fs::directory_entry> entries_of(const fs::path& folder)
{
    std::error_code missing;
    return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

descriptor open_lock(const fs::path& folder, int flags)
{
    const int fd = ::open((folder / "lock").c_str(), flags | O_CLOEXEC, 0600);
    return fd < 0 && (flags & O_CREAT) == 0 ? descriptor() : descriptor(fd, "cannot write a save");
}

void wait_for_disk(const fs::path& path)
{
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot write a save");
    // NFS and quotas report a full disk only here. Some file systems cannot sync a folder.
    if (::fsync(file.get()) != 0 && errno != EINVAL)
    {
        throw_errno("cannot write a save");
    }
}
} // namespace

std::vector<stored_save> save_folder::list() const
{
    std::vector<stored_save> saves;
    for (const auto& entry : entries_of(folder()))
    {
        const auto file = entry.path().filename().string();
        if (!file.starts_with(save_prefix))
        {
            continue;
        }
        stored_save save;
        try
        {
            shared_bytes records(read_file(entry.path()));
            save = take_message<stored_save>(records);
        }
        catch (const protocol_error& error)
        {
            save.damage = m_run.describe_damage("saves/" + file, error.what());
        }
        // A rank may just have replaced the save.
        if (save.damage.empty() || fs::exists(entry.path()))
        {
            save.file = file;
            saves.push_back(std::move(save));
        }
    }
    return saves;
}

strings save_folder::blobs_of(const stored_save& save) const
{
    try
    {
        shared_bytes records(read_file(folder() / save.file));
        take_message<stored_save>(records);
        return take_message<blob_list>(records).blobs;
    }
    catch (const protocol_error& error)
    {
        throw usage_error(m_run.describe_damage("saves/" + save.file, error.what()));
    }
}

std::shared_ptr<mapping> save_folder::load(const std::string& blob) const
{
    try
    {
        return map_blob(blobs(), blob);
    }
    catch (const std::runtime_error& error)
    {
        throw usage_error(m_run.describe_damage("saves/blobs/" + blob, error.what()));
    }
}

bool save_folder::is_being_written() const
{
    const auto lock = open_lock(folder(), O_RDWR);
    return lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

std::uintmax_t save_folder::size() const
{
    std::uintmax_t total = 0;
    for (const auto& entry : entries_of(blobs()))
    {
        std::error_code gone;
        const auto size = entry.file_size(gone);
        total += gone ? 0 : size;
    }
    return total;
}

void save_folder::drop(const std::vector<stored_save>& unwanted) const
{
    for (const auto& save : unwanted)
    {
        ::unlink((folder() / save.file).c_str());
    }
    drop_unused_blobs();
}

void save_folder::drop_unused_blobs() const
{
    const auto lock = open_lock(folder(), O_RDWR);
    const bool is_alone = lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0;
    // The last writer to finish comes here again.
    if (!is_alone && (!lock || errno == EWOULDBLOCK))
    {
        return;
    }
    std::set<std::string> needed;
    try
    {
        for (const auto& save : list())
        {
            std::ranges::move(blobs_of(save), std::inserter(needed, needed.end()));
        }
    }
    catch (const usage_error&)
    {
        // Nobody can tell which blobs a damaged record needs.
        return;
    }
    for (const auto& entry : entries_of(blobs()))
    {
        // Where locks do not work, or do not reach other machines, a recent blob may be part of a save in the making.
        std::error_code gone;
        const bool may_be_new = !is_alone && entry.last_write_time(gone) > fs::file_time_type::clock::now() - 1h;
        if (!needed.contains(entry.path().filename()) && !may_be_new)
        {
            fs::remove(entry.path(), gone);
        }
    }
}

save_writer::save_writer(stored_job run) : m_saves(std::move(run))
{
    for (const auto& folder : {m_saves.folder(), m_saves.blobs()})
    {
        if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)
        {
            throw_errno("cannot write a save");
        }
    }
    m_lock = open_lock(m_saves.folder(), O_RDWR | O_CREAT);
    while (::flock(m_lock.get(), LOCK_SH) != 0 && errno == EINTR)
    {
    }
}

std::string save_writer::put(std::string_view bytes, const std::function<void()>& still_working)
{
    return *m_blobs.insert(put_blob(m_saves.blobs(), bytes, still_working)).first;
}

std::string save_writer::commit(const stored_save& save, const std::function<void()>& still_working)
{
    for (const auto& blob : m_blobs)
    {
        wait_for_disk(m_saves.path_of(blob));
        still_working();
    }
    wait_for_disk(m_saves.blobs());
    auto file =
        fmt::format("{}{}.{}.{}.{}", save_prefix, save.attempt, save.task, save.member, save.index.substr(0, 12));
    const blob_list blobs{{m_blobs.begin(), m_blobs.end()}};
    write_atomically(m_saves.folder() / file, to_record(0, codec::encode(std::variant<stored_save>(save))) +
                                                  to_record(1, codec::encode(std::variant<blob_list>(blobs))));
    wait_for_disk(m_saves.folder());
    m_blobs.clear();
    return file;
}

void save_writer::close() noexcept
{
    if (!m_lock)
    {
        return;
    }
    // A fork of the rank, such as a loader's worker, may share the descriptor.
    ::flock(m_lock.get(), LOCK_UN);
    m_lock.close();
    try
    {
        m_saves.drop_unused_blobs();
    }
    catch (const std::exception&)
    {
        return;
    }
}
} // namespace xdist
