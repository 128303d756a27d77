#include "store/job_store.hpp"

#include <algorithm>
#include <ranges>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "errors.hpp"
#include "options/option_table.hpp"
#include "options/read_only_store.hpp"
#include "options/words.hpp"
#include "store/saves.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
fs::path state_folder(const environment& variables)
{
    // The XDG specification says to ignore a relative path.
    if (const fs::path given = lookup(variables, "XDG_STATE_HOME").value_or(""); given.is_absolute())
    {
        return given;
    }
    const fs::path home = lookup(variables, "HOME").value_or("");
    if (!home.is_absolute())
    {
        throw usage_error("runs need a place for their files; set XDG_STATE_HOME or HOME, or give store=");
    }
    return home / ".local" / "state";
}

fs::path nearest_existing(fs::path path)
{
    for (std::error_code unreadable; !fs::exists(path, unreadable) && path.has_relative_path();)
    {
        path = path.parent_path();
    }
    return path;
}

/// Other programs, such as TensorBoard, may make folders in the store too.
bool is_folder_of_run(const fs::path& folder)
{
    std::error_code unreadable;
    return fs::exists(folder / "job.json", unreadable) || fs::exists(folder / "events-000000", unreadable) ||
           (is_run_id(folder.filename().string()) && fs::exists(folder / "saves", unreadable));
}
} // namespace

job_store::job_store(const environment& variables, const std::string& folder)
    : m_folder(folder.empty() ? state_folder(variables) / "xeus-distributed"
                              : (fs::absolute(folder) / "").lexically_normal().parent_path()),
      m_is_default(folder.empty())
{
}

void job_store::check_is_usable() const
{
    const auto nearest = nearest_existing(m_folder);
    if (!is_read_only_store(m_folder) && (!fs::is_directory(nearest) || ::access(nearest.c_str(), W_OK) != 0))
    {
        throw usage_error(fmt::format("store={}: cannot write to {}", m_folder.string(), nearest.string()));
    }
    exists();
}

fs::space_info job_store::space() const
{
    return fs::space(nearest_existing(m_folder));
}

void job_store::create_folder() const
{
    fs::create_directories(m_folder.parent_path());
    if (::mkdir(m_folder.c_str(), 0700) != 0 && errno != EEXIST)
    {
        throw_errno("cannot create " + m_folder.string());
    }
    exists();
    append_file(m_folder / ".lock", "");
}

/// Loading results runs their code, so no other user may be able to write to the store.
bool job_store::exists() const
{
    struct stat info{};
    if (::stat(m_folder.c_str(), &info) != 0)
    {
        if (errno == ENOENT)
        {
            return false;
        }
        throw_errno("cannot open " + m_folder.string());
    }
    struct statvfs disk{};
    const bool is_on_read_only_disk = ::statvfs(m_folder.c_str(), &disk) == 0 && (disk.f_flag & ST_RDONLY) != 0;
    if (info.st_uid != ::geteuid() && (m_is_default || !is_on_read_only_disk))
    {
        throw usage_error(m_folder.string() +
                          " belongs to another user; give store= a folder of your own, or your own copy of that one");
    }
    if (is_read_only_store(m_folder))
    {
        return true;
    }
    // The store makes its folder private and deletes what is in it, so it must not take over one of the user's.
    if (!m_is_default && !fs::is_empty(m_folder) && !fs::exists(m_folder / ".lock"))
    {
        throw usage_error(
            fmt::format("store={0} holds other files; name a new folder, such as {0}/runs", m_folder.string()));
    }
    if ((info.st_mode & 077U) != 0)
    {
        fs::permissions(m_folder, fs::perms::owner_all);
    }
    return true;
}

strings job_store::list(bool with_foreground) const
{
    strings names;
    for (const auto& entry : exists() ? fs::directory_iterator(m_folder) : fs::directory_iterator())
    {
        std::error_code gone;
        if (const auto name = entry.path().filename().string();
            (with_foreground || !is_run_id(name)) && is_job_name(name) &&
            fs::is_directory(entry.symlink_status(gone)) && is_folder_of_run(entry.path()))
        {
            names.push_back(name);
        }
    }
    std::ranges::sort(names);
    return names;
}

std::optional<stored_job> job_store::find(const std::string& name) const
{
    try
    {
        return is_job_name(name) && exists() && is_folder_of_run(m_folder / name)
                   ? std::optional(stored_job(name, m_folder / name))
                   : std::nullopt;
    }
    catch (const std::system_error& error)
    {
        if (error.code() != std::errc::no_such_file_or_directory)
        {
            throw;
        }
        return std::nullopt;
    }
}

stored_job job_store::open(const std::string& name) const
{
    if (auto job = find(name))
    {
        return *job;
    }
    const auto others = names();
    throw usage_error(fmt::format("there is no job '{}' in {}{}", shorten(name, 80), m_folder.string(),
                                  others.empty() ? "" : fmt::format("; did you mean {}?", nearest(name, others))));
}

void job_store::check_is_free(const std::string& name) const
{
    const auto old = find(name);
    if (!old && fs::exists(m_folder / name))
    {
        throw usage_error(fmt::format("{} is no job's folder; give the job another name", (m_folder / name).string()));
    }
    if (!old)
    {
        return;
    }
    if (old->is_running())
    {
        throw usage_error(fmt::format(
            "another cell's job is running as '{}'. Give this one another name, or first run %distributed stop {}",
            name, name));
    }
    // Reading the facts throws for a damaged or newer job, since nobody can tell what such a job holds.
    old->facts();
}

/// Returns the new name of the job that had this one, if there was any. Each still earlier one moves up a number.
std::string job_store::make_way(const std::string& name) const
{
    if (!fs::exists(m_folder / name))
    {
        return "";
    }
    strings chain{name};
    for (int number = 1; fs::exists(m_folder / chain.back()); ++number)
    {
        const auto next = fmt::format("{}.{}", name, number);
        if (const auto there = find(next); there ? !there->has_supervisor() : !fs::exists(m_folder / next))
        {
            chain.push_back(next);
        }
    }
    for (auto place = chain.size() - 1; place > 0; --place)
    {
        fs::rename(m_folder / chain[place - 1], m_folder / chain[place]);
    }
    return chain[1];
}

descriptor job_store::lock_for_changes() const
{
    descriptor lock(::open((m_folder / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600),
                    "cannot write to " + m_folder.string());
    while (::flock(lock.get(), LOCK_EX) != 0)
    {
        if (errno != EINTR)
        {
            throw_errno("cannot lock " + m_folder.string() + " (give store= a folder on another file system)");
        }
    }
    // A process that was killed in the middle of a change leaves unlisted folders behind.
    for (const auto& entry : fs::directory_iterator(m_folder))
    {
        if (entry.path().filename().string().starts_with(".unlisted-"))
        {
            remove_folder(entry.path());
        }
    }
    return lock;
}

job_store::new_job job_store::create(const std::string& name, const job_facts& facts,
                                     const std::function<void(const stored_job&)>& prepare) const
{
    create_folder();
    const auto changing = lock_for_changes();
    check_is_free(name);
    const auto unlisted = m_folder / fmt::format(".unlisted-new-{}", ::getpid());
    const owned_folder if_it_fails(unlisted);
    try
    {
        if (::mkdir(unlisted.c_str(), 0700) != 0)
        {
            throw_errno("mkdir");
        }
        const stored_job job(name, unlisted);
        auto lock = job.create(facts);
        prepare(job);
        const auto moved_to = make_way(name);
        fs::rename(unlisted, m_folder / name);
        return {.job = stored_job(name, m_folder / name), .lock = std::move(lock), .earlier_moved_to = moved_to};
    }
    catch (const std::system_error& error)
    {
        throw usage_error(fmt::format("cannot store the job in {}: {} (store= sets the place)", m_folder.string(),
                                      error.code().message()));
    }
}

stored_job job_store::folder_of_run(const std::string& name, const std::string& id, const job_facts& facts) const
{
    if (auto job = find(name); job && contains(read_file(job->folder() / "job.json"), id))
    {
        return *job;
    }
    create_folder();
    if (::mkdir((m_folder / id).c_str(), 0700) != 0 && errno != EEXIST)
    {
        throw_errno("cannot write to " + m_folder.string());
    }
    stored_job run(id, m_folder / id);
    run.describe(facts);
    return run;
}

void job_store::remove(const std::string& name) const
{
    const auto job = open(name);
    const auto changing = job.is_background() ? lock_for_changes() : descriptor();
    if (save_folder(job).is_being_written() || (!job.is_background() && job.is_running()))
    {
        throw usage_error(fmt::format("the run '{}' is still running or saving", name));
    }
    if (open(name).is_running())
    {
        throw usage_error(fmt::format("the job '{}' is running; first run %distributed stop {}", name, name));
    }
    discard(name);
}

/// The folder is renamed first, so that nobody sees half a job. What others have put into it stays under its name.
void job_store::discard(const std::string& name) const
{
    const auto unlisted =
        m_folder / fmt::format(".unlisted-old-{}-{}", ::getpid(), clock::now().time_since_epoch().count());
    auto files = files_in(m_folder / name);
    const auto is_ours = [](const fs::directory_entry& file)
    { return is_file_of_run(file.path().filename().string()); };
    if (!std::ranges::all_of(files, is_ours))
    {
        for (const auto& file : files | std::views::filter(is_ours))
        {
            remove_folder(file.path());
        }
    }
    else if (fs::exists(m_folder / name))
    {
        fs::rename(m_folder / name, unlisted);
        remove_folder(unlisted);
    }
}
} // namespace xdist
