#include "store/saves.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/blobs.hpp"
#include "store/earlier_formats.hpp"
#include "store/record.hpp"

namespace xdist
{
namespace
{
constexpr std::string_view save_prefix = "save.";
/// A writer and a sweeper each show themselves before they look for the other, so never both go ahead.
constexpr std::string_view writer_role = "writer";
constexpr std::string_view sweeper_role = "sweeper";
/// The file that asks the last writer to delete unused blobs.
constexpr std::string_view sweep_request = "untidy";
constexpr auto patience_of_reader = 15s;
/// Far longer, since a mistake would cost a save, and the clocks of two machines may differ.
constexpr auto patience_of_sweeper = 10min;

struct blob_list
{
    strings blobs;
    XDIST_MESSAGE("blobs", blobs)
};

void wait_for_disk(const fs::path& path)
{
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot write a save");
    // NFS and quotas report a full disk only here. Some file systems cannot sync a folder.
    if (::fsync(file.get()) != 0 && errno != EINVAL)
    {
        throw_errno("cannot write a save");
    }
}

bool is_anyone_present(const fs::path& folder, std::string_view role, clock::duration patience)
{
    return std::ranges::any_of(files_of_role(folder, role),
                               [&](const fs::path& file) { return is_present(file, patience); });
}

entry take_entry(shared_bytes& records, const stored_job& run)
{
    const auto first = take_record(records);
    if (!first)
    {
        throw protocol_error("it is cut short");
    }
    const auto earlier = entry_of_format_2(first->message, run);
    return earlier ? *earlier : entry_in(first->message.header);
}

void add_batches(entries& found, const stored_job& run)
{
    for (const auto& map : files_in(run.folder() / "maps"))
    {
        const auto holds_batches = [](const fs::directory_entry& file)
        {
            std::error_code gone;
            return file.path().extension() == ".batches" && file.file_size(gone) > 0;
        };
        if (std::ranges::any_of(files_in(map.path()), holds_batches))
        {
            auto& batches = found.emplace_back();
            batches.id = batches.file = "maps/" + map.path().filename().string();
            batches.what = entry::kind::batches;
            batches.where = entry::place::own_file;
        }
    }
}

bool has_succeeded(const stored_job& run)
{
    try
    {
        auto records = run.outcome();
        return read_ending(records).how == verdict::ending::ok;
    }
    catch (const protocol_error&)
    {
        return false;
    }
}

/// A line of the list is an entry's id and a name. In format 2 it is a name alone, which counts for every entry.
void add_bound_names(entries& found, const stored_job& run)
{
    std::map<std::string, strings> by_id;
    for (const auto& line : run.words_in("recovered"))
    {
        const auto words = split(line, ' ');
        by_id[words.size() == 1 ? "" : words.front()].push_back(words.back());
    }
    const bool was_collected = run.was_collected();
    for (auto& saved : found)
    {
        saved.bound = was_collected ? saved.names : by_id[""];
        std::ranges::copy(by_id[saved.id], std::back_inserter(saved.bound));
    }
}
} // namespace

entries save_folder::read_records() const
{
    entries found;
    for (const auto& record_file : files_in(folder()))
    {
        const auto file = record_file.path().filename().string();
        if (!file.starts_with(save_prefix))
        {
            continue;
        }
        entry saved;
        try
        {
            shared_bytes records(read_file(record_file.path()));
            saved = take_entry(records, m_run);
        }
        catch (const protocol_error& error)
        {
            saved.damage = m_run.describe_damage("saves/" + file, error.what());
        }
        // A rank may just have replaced the save.
        if (saved.damage.empty() || fs::exists(record_file.path()))
        {
            saved.file = file;
            saved.id = saved.id.empty() ? file : saved.id;
            found.push_back(std::move(saved));
        }
    }
    return found;
}

entries save_folder::list() const
{
    auto found = read_records();
    add_parcel_files(found, m_run);
    add_batches(found, m_run);
    if (!found.empty())
    {
        add_bound_names(found, m_run);
    }
    if (std::ranges::any_of(found, &entry::round) && has_succeeded(m_run))
    {
        for (auto& saved : found)
        {
            saved.is_outdated = saved.round > 0;
        }
    }
    return found;
}

strings save_folder::blobs_of(const std::string& file) const
{
    try
    {
        shared_bytes records(read_file(folder() / file));
        take_record(records);
        return take_message<blob_list>(records).blobs;
    }
    catch (const protocol_error& error)
    {
        throw usage_error(m_run.describe_damage("saves/" + file, error.what()));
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

std::shared_ptr<mapping> save_folder::load_parcel(const std::string& file) const
{
    auto parcel = file.starts_with(save_prefix) ? load(blobs_of(file).at(0)) : load_parcel_file(m_run, file);
    // A copy keeps no deleted file's room on the disk.
    return parcel->size() < 64 * limits::mib ? std::make_shared<mapping>(copy_to_memory(parcel->view())->path())
                                             : parcel;
}

bool save_folder::is_being_written() const
{
    return is_anyone_present(at_work(), writer_role, patience_of_reader);
}

std::uintmax_t save_folder::size_of(const entries& counted) const
{
    std::set<std::string> names;
    for (const auto& saved : counted)
    {
        // An entry that is damaged, or has just been dropped, counts as empty.
        ignoring_errors([&] { std::ranges::move(blobs_of(saved.file), std::inserter(names, names.end())); });
    }
    std::uintmax_t total = 0;
    for (const auto& name : names)
    {
        std::error_code gone;
        const auto size = fs::file_size(path_of(name), gone);
        total += gone ? 0 : size;
    }
    return total;
}

std::string save_folder::store(entry described, const mapping& parcel) const
{
    save_writer writer(m_run);
    const auto nothing = [] {};
    described.where = described.where == entry::place::memory ? entry::place::one_blob : entry::place::elsewhere;
    described.index = writer.put(parcel.view(), nothing);
    return writer.commit(described, nothing);
}

void save_folder::note_bound(const std::map<std::string, strings>& names) const
{
    strings lines;
    for (const auto& [id, its_names] : names)
    {
        for (const auto& name : its_names)
        {
            lines.push_back(fmt::format("{} {}", id, name));
        }
    }
    m_run.add_word("recovered", join(lines, "\n"));
}

void save_folder::drop(const entries& unwanted) const
{
    for (const auto& saved : unwanted)
    {
        ::unlink(((saved.where == entry::place::own_file ? m_run.folder() : folder()) / saved.file).c_str());
    }
    if (!unwanted.empty() && fs::exists(folder()))
    {
        ::mkdir(at_work().c_str(), 0700);
        write_file(at_work() / sweep_request, "");
        drop_unused_blobs();
    }
}

void save_folder::drop_unused_blobs() const
{
    const presence sweeping(at_work(), sweeper_role);
    const auto writers = files_of_role(at_work(), writer_role);
    // The last writer to finish comes here again.
    if (std::ranges::any_of(writers, [](const fs::path& file) { return is_present(file, patience_of_sweeper); }))
    {
        return;
    }
    std::error_code gone;
    fs::remove(at_work() / sweep_request, gone);
    for (const auto& of_dead_writer : writers)
    {
        fs::remove(of_dead_writer, gone);
    }
    std::set<std::string> needed;
    try
    {
        for (const auto& saved : read_records())
        {
            std::ranges::move(blobs_of(saved.file), std::inserter(needed, needed.end()));
        }
    }
    catch (const usage_error&)
    {
        // Nobody can tell which blobs a damaged record needs.
        return;
    }
    for (const auto& blob : files_in(blobs()))
    {
        if (!needed.contains(blob.path().filename()))
        {
            fs::remove(blob.path(), gone);
        }
    }
}

save_writer::save_writer(stored_job run) : m_saves(std::move(run))
{
    for (const auto& folder : {m_saves.folder(), m_saves.blobs(), m_saves.at_work()})
    {
        if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)
        {
            throw_errno("cannot write a save");
        }
    }
    m_presence = std::make_unique<presence>(m_saves.at_work(), writer_role);
    while (is_anyone_present(m_saves.at_work(), sweeper_role, patience_of_reader))
    {
        std::this_thread::sleep_for(1ms);
    }
}

std::string save_writer::put(std::string_view bytes, const std::function<void()>& still_working)
{
    return *m_blobs.insert(put_blob(m_saves.blobs(), bytes, *m_presence, still_working)).first;
}

std::string save_writer::commit(const entry& described, const std::function<void()>& still_working)
{
    for (const auto& blob : m_blobs)
    {
        wait_for_disk(m_saves.path_of(blob));
        still_working();
    }
    wait_for_disk(m_saves.blobs());
    auto file = fmt::format("{}{}.{}.{}.{}{}", save_prefix, described.attempt, described.task, described.member,
                            blob_name_of(described.id).substr(0, 12),
                            described.where == entry::place::elsewhere ? ".elsewhere" : "");
    const blob_list blobs{{m_blobs.begin(), m_blobs.end()}};
    write_atomically(m_saves.folder() / file, to_record(0, raw_message{.header = text_of(described), .frames = {}}) +
                                                  to_record(1, codec::encode(std::variant<blob_list>(blobs))));
    wait_for_disk(m_saves.folder());
    m_blobs.clear();
    return file;
}

void save_writer::close() noexcept
{
    if (!m_presence)
    {
        return;
    }
    // Unused blobs only cost room, and the next writer tries again.
    ignoring_errors(
        [&]
        {
            m_presence.reset();
            const auto request = m_saves.at_work() / sweep_request;
            if (!m_blobs.empty())
            {
                write_file(request, "");
            }
            if (fs::exists(request))
            {
                m_saves.drop_unused_blobs();
            }
        });
}
} // namespace xdist
