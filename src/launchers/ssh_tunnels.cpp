#include "launchers/ssh_tunnels.hpp"

#include <array>
#include <iostream>
#include <mutex>
#include <thread>

#include <poll.h>
#include <sys/socket.h>

#include "launchers/node_python.hpp"
#include "limits.hpp"
#include "platform/local_socket.hpp"
#include "platform/process.hpp"

namespace xdist
{
namespace
{
constexpr std::string_view has_logged_in = "xeus-distributed-has-logged-in";
constexpr auto time_to_log_in = 25s;
constexpr int failure_of_ssh = 255;

void report_first(const std::string& cause)
{
    static std::once_flag reported;
    std::call_once(reported, [&] { std::cout << cause + '\n' << std::flush; });
}

[[noreturn]] void end_with(const std::string& cause)
{
    report_first(cause);
    // The guard ends the other connections.
    std::_Exit(1);
}

/// One word for the remote shell, which may still fill in a leading `~/`.
std::string for_shell(std::string_view word)
{
    const std::size_t home = word.starts_with("~/") ? 2 : 0;
    return fmt::format("{}'{}'", word.substr(0, home), join(split(word.substr(home), '\''), R"('\'')"));
}

class tunnel
{
public:
    tunnel(const tunnel_settings& settings, std::string host) : m_settings(settings), m_host(std::move(host)) {}

    void serve(std::size_t node)
    {
        start_ssh(node);
        if (wait_for_agent())
        {
            carry_messages();
        }
        const auto status = wait_for(m_pid);
        read_errors();
        if (!m_has_begun)
        {
            end_with(explain(status));
        }
        // The other connections stay, since their ranks have yet to save.
        if (status.code != 0 || status.signal != 0)
        {
            report_first(explain(status));
        }
    }

private:
    void start_ssh(std::size_t node)
    {
        const auto remote = fmt::format("echo {}; exec {} -c {} ssh {}", has_logged_in, for_shell(m_settings.python),
                                        for_shell(start_agent_code), node);
        // ControlMaster is off, or the job's end would cut a shared connection with the user's own sessions in it.
        const strings command{m_settings.ssh, "-T", "-oBatchMode=yes", "-oClearAllForwardings=yes",
                              "-oControlMaster=no", "-oRemoteCommand=none",
                              // The supervisor decides when a silent node is lost.
                              "-oServerAliveCountMax=10000", "--", m_host, remote};
        auto input = make_socket_pair();
        auto output = make_output_pipe();
        auto errors = make_output_pipe();
        // BatchMode does not reach a jump host's ssh, so that ssh gets no terminal and no dialogue to prompt with.
        m_pid = spawn(command, with_overrides(own_environment(), {{"SSH_ASKPASS_REQUIRE", "never"}}),
                      {input.theirs.get(), output.theirs.get(), errors.theirs.get()}, leads::session);
        m_input = std::move(input.ours);
        m_output = std::move(output.ours);
        m_error_pipe = std::move(errors.ours);
    }

    bool wait_for_agent()
    {
        const auto deadline = clock::now() + time_to_log_in;
        while (m_output && !contains(m_received, agent_has_begun))
        {
            if (!m_has_logged_in && clock::now() >= deadline)
            {
                end_with(fmt::format("cannot log in to {}: it has not answered for {} s", m_host, time_to_log_in / 1s));
            }
            keep_end(m_received, "", limits::kib);
            read_output(m_has_logged_in ? never : deadline);
            m_has_logged_in = m_has_logged_in || contains(m_received, has_logged_in);
        }
        m_has_begun = contains(m_received, agent_has_begun);
        return m_has_begun;
    }

    void carry_messages()
    {
        m_received.erase(0, m_received.find(agent_has_begun) + agent_has_begun.size());
        auto supervisor = connect_to_own_user(m_settings.socket);
        // The socket's queue may be full when many hosts come at once.
        for (int tries = 0; !supervisor && tries < 500; ++tries)
        {
            std::this_thread::sleep_for(10ms);
            supervisor = connect_to_own_user(m_settings.socket);
        }
        if (!supervisor)
        {
            end_with("cannot connect to " + m_settings.socket);
        }
        const std::jthread to_agent(pass_bytes, supervisor.get(), m_input.get());
        while (m_output || !m_received.empty())
        {
            // A supervisor takes nothing while its readers are behind, so the send has no real time limit.
            send_all(supervisor, std::exchange(m_received, ""), 24h * 365);
            read_output(m_output ? never : clock::now());
        }
        ::shutdown(supervisor.get(), SHUT_RDWR);
    }

    void read_output(time_point deadline)
    {
        std::array items{pollfd{.fd = m_output.get(), .events = POLLIN, .revents = 0},
                         pollfd{.fd = m_error_pipe.get(), .events = POLLIN, .revents = 0}};
        ::poll(items.data(), items.size(), static_cast<int>(time_until(deadline).count()));
        read_waiting(m_output, m_received);
        read_errors();
    }

    void read_errors()
    {
        read_waiting(m_error_pipe, m_errors);
        keep_end(m_errors, "", 4 * limits::kib);
    }

    std::string explain(const exit_status& status) const
    {
        const auto said = last_line(m_errors);
        if (!m_has_logged_in)
        {
            return fmt::format(
                "cannot log in to {}: {}{}", m_host, said.empty() ? "it ran no command" : said,
                contains(said, "denied") || contains(said, "Host key")
                    ? fmt::format(" Nothing can be asked here, so make `ssh {}` work without a prompt first.", m_host)
                    : "");
        }
        if (status.code == failure_of_ssh || status.signal != 0)
        {
            return fmt::format("node {} was lost: {}", m_host, said.empty() ? "its ssh connection ended" : said);
        }
        return explain_end_of_agent(m_host, m_settings.python, status.code, m_errors);
    }

    const tunnel_settings& m_settings;
    std::string m_host;
    pid_t m_pid = 0;
    descriptor m_input;
    descriptor m_output;
    descriptor m_error_pipe;
    std::string m_received;
    std::string m_errors;
    bool m_has_logged_in = false;
    bool m_has_begun = false;
};
} // namespace

void run_tunnels(const tunnel_settings& settings, const strings& hosts)
{
    std::vector<std::jthread> threads;
    threads.reserve(hosts.size());
    for (std::size_t node = 0; node < hosts.size(); ++node)
    {
        threads.emplace_back(
            [&, node]
            {
                try
                {
                    tunnel(settings, hosts[node]).serve(node);
                }
                catch (const std::exception& error)
                {
                    end_with(fmt::format("cannot connect to {}: {}", hosts[node], error.what()));
                }
            });
    }
}
} // namespace xdist
