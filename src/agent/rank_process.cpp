#include "agent/rank_process.hpp"

#include <cerrno>

#include <sys/socket.h>

#include "errors.hpp"
#include "limits.hpp"

namespace xdist
{
rank_process::rank_process(const strings& command, const environment& variables)
{
    std::array pipes{make_output_pipe(), make_output_pipe(), make_output_pipe()};
    auto control = make_socket_pair();
    m_pid = spawn(command, variables,
                  {-1, pipes[0].theirs.get(), pipes[1].theirs.get(), pipes[2].theirs.get(), control.theirs.get()},
                  leads::session);
    for (std::size_t index = 0; index < stream_count; ++index)
    {
        m_streams.at(index) = std::move(pipes.at(index).ours);
    }
    m_control = std::move(control.ours);
}

std::string rank_process::read_stream(std::size_t index)
{
    std::string bytes;
    read_waiting(m_streams.at(index), bytes);
    return bytes;
}

strings rank_process::read_reports()
{
    const auto searched = m_unfinished_report.size();
    read_waiting(m_control, m_unfinished_report);
    if (m_unfinished_report.find('\n', searched) == std::string::npos)
    {
        if (m_unfinished_report.size() > limits::message)
        {
            throw protocol_error("a rank's report is over the size limit");
        }
        return {};
    }
    auto lines = split(m_unfinished_report, '\n');
    m_unfinished_report = std::move(lines.back());
    lines.pop_back();
    return lines;
}

void rank_process::tell(const std::string& line)
{
    m_untold.append(line).push_back('\n');
    keep_telling();
}

void rank_process::keep_telling()
{
    const auto sent = ::send(m_control.get(), m_untold.data(), m_untold.size(), MSG_NOSIGNAL);
    if (sent >= 0)
    {
        m_untold.erase(0, static_cast<std::size_t>(sent));
    }
    else if (errno != EAGAIN)
    {
        m_untold.clear();
    }
}
} // namespace xdist
