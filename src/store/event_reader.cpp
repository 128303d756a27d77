#include "store/event_reader.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "store/event_writer.hpp"
#include "store/record.hpp"

namespace xdist
{
event_reader::event_reader(fs::path folder, extent wanted)
    : m_folder(std::move(folder)), m_extent(wanted), m_last_wanted(std::numeric_limits<std::int64_t>::max())
{
    if (const auto now = files(); wanted == extent::so_far && !now.empty())
    {
        m_last_wanted = *now.rbegin();
    }
}

std::set<std::int64_t> event_reader::files() const
{
    constexpr std::string_view prefix = "events-";
    std::set<std::int64_t> indices;
    std::error_code gone;
    for (const auto& entry : fs::directory_iterator(m_folder, gone))
    {
        const auto name = entry.path().filename().string();
        if (const auto index = name.starts_with(prefix) ? to_integer(name.substr(prefix.size())) : std::nullopt)
        {
            indices.insert(*index);
        }
    }
    return indices;
}

std::optional<std::int64_t> event_reader::next_file() const
{
    const auto all = files();
    const auto next = all.upper_bound(m_index);
    if (next == all.end() || *next > m_last_wanted)
    {
        return std::nullopt;
    }
    return m_extent == extent::latest ? *all.rbegin() : *next;
}

bool event_reader::read(std::vector<event::any>& events)
{
    // The next file is looked for before the read, since only a file that has a successor is known to be complete.
    const auto next = next_file();
    const bool skips = next && m_extent == extent::latest && *next > m_index + 1;
    if (!skips && read_more(events))
    {
        return true;
    }
    if (!next)
    {
        return false;
    }
    if (!skips && !m_unread.empty())
    {
        note_damage("a file ends in the middle of a record", events);
    }
    m_unread.clear();
    m_index = *next;
    m_file.close();
    try
    {
        m_file =
            descriptor(::open(event_file(m_folder, m_index).c_str(), O_RDONLY | O_CLOEXEC), "a file cannot be read");
    }
    catch (const std::system_error& error)
    {
        // The writer may just have deleted the file.
        if (error.code() != std::errc::no_such_file_or_directory)
        {
            note_damage(error.what(), events);
        }
    }
    return true;
}

bool event_reader::read_more(std::vector<event::any>& events)
{
    std::error_code unreadable;
    const auto size = m_file ? fs::file_size(m_file.path(), unreadable) : 0;
    const auto place = m_file ? static_cast<std::uintmax_t>(::lseek(m_file.get(), 0, SEEK_CUR)) : 0;
    if (unreadable || size <= place)
    {
        return false;
    }
    const auto before = m_unread.size();
    m_unread.resize(before + std::min<std::uintmax_t>(size - place, 2 * limits::mib));
    const auto count = ::read(m_file.get(), &m_unread[before], m_unread.size() - before);
    m_unread.resize(before + static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    shared_bytes bytes(std::exchange(m_unread, ""));
    try
    {
        read_records(bytes, events);
        m_unread = bytes.str();
    }
    catch (const protocol_error& error)
    {
        note_damage(error.what(), events);
        m_file.close();
    }
    return count > 0;
}

void event_reader::read_records(shared_bytes& bytes, std::vector<event::any>& events)
{
    while (const auto one = take_record(bytes))
    {
        if (one->number < m_next_number)
        {
            continue;
        }
        if (one->number > m_next_number && m_extent != extent::latest && !std::exchange(m_is_in_gap, true))
        {
            events.emplace_back(event::notice{fmt::format(
                "some output is missing here: a job keeps {} of its start and its end, and less on a full disk",
                format_bytes(limits::stored_output))});
        }
        auto what = event_in(*one);
        m_next_number = one->number + 1;
        m_is_in_gap = m_is_in_gap && !std::holds_alternative<event::output>(what);
        if (const auto* launched = std::get_if<event::launched>(&what))
        {
            m_tasks = launched->tasks;
        }
        if (names_a_known_task(what))
        {
            events.push_back(std::move(what));
        }
    }
}

/// Damage may have taken the event that gives the number of tasks.
bool event_reader::names_a_known_task(const event::any& what) const
{
    const overloaded is_known{[&](const event::task_changed& one) { return one.status.index < m_tasks; },
                              [&](const event::memory_measured& one) { return one.task < m_tasks; },
                              [](const auto& /*needs_no_state*/) { return true; }};
    return std::visit(is_known, what);
}

void event_reader::check_count(std::uint64_t count, std::vector<event::any>& events)
{
    if (m_next_number < count && !m_is_in_gap)
    {
        note_damage("its end is missing", events);
    }
}

void event_reader::note_damage(const std::string& problem, std::vector<event::any>& events)
{
    m_has_met_damage = m_is_in_gap = true;
    events.emplace_back(event::notice{fmt::format("the stored output is damaged here ({})", problem)});
}
} // namespace xdist
