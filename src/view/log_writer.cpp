#include "view/log_writer.hpp"

namespace xdist
{
log_writer::log_writer(event_log& events, fs::path folder, bool is_users_folder)
    : m_events(events), m_cursor(events), m_folder(std::move(folder)), m_is_users_folder(is_users_folder)
{
}

void log_writer::write_unread()
{
    for (const auto& one : m_cursor.read())
    {
        if (const auto problem = write(one.what))
        {
            m_events.append(event::notice{*problem});
        }
    }
}

std::optional<std::string> log_writer::write(const event::any& what)
{
    if (const auto* launched = std::get_if<event::launched>(&what))
    {
        auto& files = m_files.emplace(m_folder, launched->tasks);
        return m_is_users_folder ? files.create_files() : std::nullopt;
    }
    const auto* output = std::get_if<event::output>(&what);
    return output != nullptr && m_files ? m_files->append(output->task, output->stream, output->bytes.view())
                                        : std::nullopt;
}
} // namespace xdist
