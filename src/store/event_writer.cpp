#include "store/event_writer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include <fcntl.h>
#include <unistd.h>

#include "store/record.hpp"
#include "text/doubles.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t files_at_cap = 32;
constexpr int lasting_notices = 200;
constexpr std::size_t longest_lasting_event = 16 * limits::kib;

bool differs_much(std::uint64_t before, std::uint64_t now)
{
    return std::max(before, now) - std::min(before, now) > before / 32;
}

/// One number if the tasks agree, or else the least and the greatest. No task's NaN is hidden.
std::string describe_span(const std::map<int, double>& of_tasks)
{
    const auto values = of_tasks | std::views::values;
    if (std::ranges::any_of(values, [](double one) { return std::isnan(one); }))
    {
        return "nan";
    }
    const auto least = fmt::format("{:.4g}", std::ranges::min(values));
    const auto most = fmt::format("{:.4g}", std::ranges::max(values));
    return least == most ? least : fmt::format("{}..{}", least, most);
}
} // namespace

fs::path event_file(const fs::path& folder, std::int64_t index)
{
    return folder / fmt::format("events-{:06}", index);
}

event_writer::event_writer(fs::path folder, std::size_t cap, bool is_remote)
    : m_folder(std::move(folder)), m_cap(cap), m_file_size(cap / files_at_cap), m_is_remote(is_remote)
{
}

void event_writer::add(const event::any& what)
{
    if (!is_news(what))
    {
        return;
    }
    note_for_listings(what);
    const auto number = m_next_number++;
    m_unwritten.push_back({.number = number, .bytes = to_record(number, what), .about = subject_of(what)});
    auto& added = m_unwritten.back();
    m_unwritten_bytes += added.bytes.size();
    added.is_kept_number =
        std::holds_alternative<event::metrics>(what) && (m_number_bytes += added.bytes.size()) <= limits::metrics;
}

/// Memory is measured every second, which over hours would crowd out the output.
bool event_writer::is_news(const event::any& what)
{
    const auto* measured = std::get_if<event::memory_measured>(&what);
    if (measured == nullptr)
    {
        return true;
    }
    auto& last = m_memory[measured->task];
    const bool has_changed =
        differs_much(last.memory, measured->memory) || differs_much(last.gpu_memory, measured->gpu_memory);
    last = has_changed ? *measured : last;
    return has_changed;
}

std::optional<event_writer::subject> event_writer::subject_of(const event::any& what)
{
    using found = std::optional<int>;
    const overloaded find{[](const event::launched& /*one*/) -> found { return 0; },
                          [](const event::stopping& /*one*/) -> found { return 0; },
                          [](const event::straggler& /*one*/) -> found { return 0; },
                          [](const event::task_changed& one) -> found { return one.status.index; },
                          [](const event::memory_measured& one) -> found { return one.task; },
                          [&](const event::notice& /*one*/) -> found { return m_notices++ % lasting_notices; },
                          [](const auto& /*other*/) -> found { return std::nullopt; }};
    const auto which = std::visit(find, what);
    return which ? std::optional(subject(what.index(), *which)) : std::nullopt;
}

void event_writer::write()
{
    try
    {
        for (write_rest(); !m_unwritten.empty(); write_rest())
        {
            const auto fits = [&](const entry& one) { return m_new_in_file + one.bytes.size() <= m_file_size; };
            if (!m_file || (m_new_in_file > 0 && !fits(m_unwritten.front())))
            {
                start_file();
            }
            for (; m_begun < m_unwritten.size() && (m_begun == 0 || fits(m_unwritten[m_begun])); ++m_begun)
            {
                m_rest += m_unwritten[m_begun].bytes;
                m_new_in_file += m_unwritten[m_begun].bytes.size();
                if (m_unwritten[m_begun].is_kept_number)
                {
                    m_files_with_numbers.insert(m_sizes.rbegin()->first);
                }
            }
            make_room(m_rest.size());
        }
        write_for_listings();
    }
    catch (const std::system_error&)
    {
        drop_old_output();
        throw;
    }
}

void event_writer::start_file()
{
    const auto index = m_sizes.empty() ? 0 : m_sizes.rbegin()->first + 1;
    m_file = descriptor(::open(event_file(m_folder, index).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600),
                        "cannot store the output");
    m_sizes[index] = 0;
    m_new_in_file = 0;
    std::map<std::uint64_t, std::string_view> in_order;
    for (const auto& [about, one] : m_lasting)
    {
        in_order[one.number] = one.bytes;
    }
    for (const auto& [number, bytes] : in_order)
    {
        m_rest += bytes;
    }
}

void event_writer::make_room(std::size_t bytes)
{
    m_sizes.rbegin()->second += bytes;
    const auto add_size = [](std::size_t sum, const auto& file) { return sum + file.second; };
    while (m_sizes.size() > 2 && std::accumulate(m_sizes.begin(), m_sizes.end(), std::size_t(), add_size) > m_cap)
    {
        const auto oldest = std::next(m_sizes.begin());
        drop_file(oldest->first);
        m_sizes.erase(oldest);
    }
}

void event_writer::drop_file(std::int64_t index)
{
    const auto file = event_file(m_folder, index);
    std::string numbers;
    try
    {
        shared_bytes records(m_files_with_numbers.contains(index) ? read_file(file) : "");
        while (const auto one = take_record(records))
        {
            const auto what = event_in(*one);
            numbers += std::holds_alternative<event::metrics>(what) ? to_record(one->number, what) : "";
        }
    }
    catch (const protocol_error&)
    {
        // A file that something else has damaged stays, so that a reader names the damage.
        return;
    }
    if (numbers.empty())
    {
        ::unlink(file.c_str());
        return;
    }
    write_atomically(file, numbers);
}

void event_writer::write_rest()
{
    while (!m_rest.empty())
    {
        const auto count = ::write(m_file.get(), m_rest.data(), m_rest.size());
        if (count < 0 && errno != EINTR)
        {
            throw_errno("cannot store the output");
        }
        m_rest.erase(0, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    }
    for (; m_begun > 0; --m_begun, m_unwritten.pop_front())
    {
        auto& written = m_unwritten.front();
        m_unwritten_bytes -= written.bytes.size();
        if (const auto about = written.about; about && written.bytes.size() <= longest_lasting_event)
        {
            m_lasting[*about] = std::move(written);
        }
    }
}

void event_writer::drop_old_output()
{
    if (m_unwritten_bytes <= 2 * m_file_size)
    {
        return;
    }
    const auto is_dropped = [&](const entry& one)
    {
        const bool drops = !one.about && !one.is_kept_number && m_unwritten_bytes > m_file_size;
        m_unwritten_bytes -= drops ? one.bytes.size() : 0;
        return drops;
    };
    // The last entry stays, since its number shows a reader that events are missing.
    const auto first = m_unwritten.begin() + static_cast<std::ptrdiff_t>(std::min(m_begun, m_unwritten.size() - 1));
    m_unwritten.erase(std::remove_if(first, m_unwritten.end() - 1, is_dropped), m_unwritten.end() - 1);
}

void event_writer::note_for_listings(const event::any& what)
{
    constexpr std::size_t most_numbers = 12;
    if (const auto* changed = std::get_if<event::task_changed>(&what); changed != nullptr && m_is_remote)
    {
        m_has_new_nodes = m_nodes.insert(split(changed->status.device, ' ').front()).second || m_has_new_nodes;
    }
    const auto* reported = std::get_if<event::metrics>(&what);
    const auto size = reported == nullptr ? 0 : reported->names.size() * sizeof(double);
    if (size == 0 || reported->rows.size() < size)
    {
        return;
    }
    const auto last = doubles_in(reported->rows.view().substr(reported->rows.size() - size));
    for (std::size_t index = 0; index < last.size(); ++index)
    {
        if (const auto& name = reported->names[index];
            m_last_numbers.size() < most_numbers || m_last_numbers.contains(name))
        {
            m_last_numbers[name][reported->task] = last[index];
        }
    }
    m_has_new_numbers = true;
}

void event_writer::write_for_listings()
{
    if (m_has_new_nodes)
    {
        write_atomically(m_folder / "nodes", join(strings(m_nodes.begin(), m_nodes.end()), "\n"));
        m_has_new_nodes = false;
    }
    if (m_has_new_numbers && clock::now() >= m_write_numbers_at)
    {
        strings lines;
        for (const auto& [name, of_tasks] : m_last_numbers)
        {
            lines.push_back(fmt::format("{}={}", shorten(join(split(name, '\n'), " "), 40), describe_span(of_tasks)));
        }
        write_file(m_folder / ".numbers", join(lines, "\n"));
        fs::rename(m_folder / ".numbers", m_folder / "numbers");
        m_has_new_numbers = false;
        m_write_numbers_at = clock::now() + 2s;
    }
}

void event_writer::wait_for_disk()
{
    m_write_numbers_at = {};
    write_for_listings();
    ::fsync(m_file.get());
}

std::string event_writer::unwritten(std::uint64_t first) const
{
    std::string records;
    for (const auto& one : m_unwritten)
    {
        if (one.number >= first && records.size() < m_file_size)
        {
            records += one.bytes;
        }
    }
    return records;
}
} // namespace xdist
