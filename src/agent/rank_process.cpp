#include "agent/rank_process.hpp"

#include <algorithm>
#include <cerrno>

#include <sys/socket.h>
#include <unistd.h>

#include "platform/signals.hpp"
#include "templates/template_order.hpp"

namespace xdist
{
rank_process::rank_process(to_agent::spawn wanted) : m_wanted(std::move(wanted))
{
    start();
}

void rank_process::start()
{
    std::array pipes{make_output_pipe(), make_output_pipe(), make_output_pipe()};
    auto control = make_socket_pair();
    auto keeper = make_socket_pair();
    const std::array theirs{pipes[0].theirs.get(), pipes[1].theirs.get(), pipes[2].theirs.get(), control.theirs.get(),
                            keeper.theirs.get()};
    const template_order order{
        .imports = m_wanted.imports, .variables = m_wanted.variables, .outlives_kernel = m_wanted.outlives_kernel};
    if (!m_wanted.template_path.empty() && m_tries_left-- > 0 && send_order(m_wanted.template_path, order, theirs))
    {
        m_keeper = std::move(keeper.ours);
    }
    else
    {
        m_pid = spawn(m_wanted.command, m_wanted.variables, {-1, theirs[0], theirs[1], theirs[2], theirs[3]},
                      leads::session);
    }
    for (std::size_t index = 0; index < stream_count; ++index)
    {
        m_streams.at(index) = std::move(pipes.at(index).ours);
    }
    m_control = std::move(control.ours);
    m_reports = {};
}

std::optional<exit_status> rank_process::hear_from_keeper()
{
    read_waiting(m_keeper, m_heard);
    const auto number_at = [&](std::size_t start)
    { return static_cast<int>(std::strtol(&m_heard.at(start), nullptr, 10)); };
    const auto lines = std::ranges::count(m_heard, '\n');
    if (lines > 0)
    {
        m_pid = number_at(0);
        m_keeper_pid = number_at(m_heard.find(' '));
    }
    if (lines > 1)
    {
        return exit_status{
            .pid = m_pid, .code = number_at(m_heard.find('\n')), .signal = number_at(m_heard.rfind(' '))};
    }
    if (!m_keeper && m_pid != 0)
    {
        // A rank is killed when its keeper is.
        return exit_status{.pid = m_pid, .code = 0, .signal = SIGKILL};
    }
    if (!m_keeper)
    {
        start();
    }
    return std::nullopt;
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
    if (m_pid == 0)
    {
        return;
    }
    if (number == stack_signal || number == SIGINT)
    {
        signal_main_thread(m_pid, number);
        return;
    }
    // A keeper that somebody has stopped would never report the rank's end.
    if (m_keeper)
    {
        ::kill(m_keeper_pid, SIGCONT);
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
    if (!has_unsent())
    {
        return;
    }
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
