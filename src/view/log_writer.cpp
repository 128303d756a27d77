#include "view/log_writer.hpp"

#include <map>

namespace xdist
{
log_writer::log_writer(event_log& events, log_folder folder)
    : m_events(events), m_cursor(events), m_folder(std::move(folder))
{
    if (!m_folder.notice.empty())
    {
        report(m_folder.notice);
    }
}

void log_writer::write_unread()
{
    std::map<std::pair<int, std::size_t>, std::string> by_file;
    for (const auto& one : m_cursor.read())
    {
        if (const auto* output = std::get_if<event::output>(&one.what))
        {
            by_file[{output->task, output->stream}] += output->bytes.view();
        }
        else if (const auto* launched = std::get_if<event::launched>(&one.what))
        {
            auto& files = m_files.emplace(m_folder.path, launched->tasks);
            report(m_folder.claim ? files.create_files() : std::nullopt);
        }
    }
    for (const auto& [file, bytes] : by_file)
    {
        report(m_files ? m_files->append(file.first, file.second, bytes) : std::nullopt);
    }
}

void log_writer::report(const std::optional<std::string>& problem)
{
    if (problem)
    {
        m_events.append(event::notice{*problem});
    }
}
} // namespace xdist
