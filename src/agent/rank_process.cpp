#include "agent/rank_process.hpp"

#include <cerrno>

#include <sys/socket.h>
#include <unistd.h>

#include "platform/signals.hpp"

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

std::vector<shared_bytes> rank_process::read_reports()
{
    std::string bytes;
    read_waiting(m_control, bytes);
    return m_reports.feed(bytes);
}

void rank_process::send_signal(int number) const
{
    if (number == stack_signal || number == SIGINT)
    {
        signal_main_thread(m_pid, number);
        return;
    }
    ::kill(-m_pid, number);
    // The rank may have left its process group.
    if (::getpgid(m_pid) != m_pid)
    {
        ::kill(m_pid, number);
    }
}

void rank_process::tell(const shared_bytes& message)
{
    m_unsent += message.view();
    keep_sending();
}

void rank_process::keep_sending()
{
    const auto sent = ::send(m_control.get(), m_unsent.data(), m_unsent.size(), MSG_NOSIGNAL);
    if (sent >= 0)
    {
        m_unsent.erase(0, static_cast<std::size_t>(sent));
    }
    else if (errno != EAGAIN)
    {
        m_unsent.clear();
    }
}
} // namespace xdist
