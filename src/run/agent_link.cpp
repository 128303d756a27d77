#include "run/agent_link.hpp"

#include <csignal>

#include <sys/un.h>
#include <unistd.h>

#include "errors.hpp"
#include "limits.hpp"
#include "slurm/srun.hpp"

namespace xdist
{
namespace
{
/// libzmq aborts the process, and so the notebook, where it cannot get a descriptor for its own threads.
fs::path with_spare_descriptors(const fs::path& folder)
{
    try
    {
        const std::vector<wakeup> spare(24);
        return folder;
    }
    catch (const std::system_error& error)
    {
        remove_folder(folder);
        throw usage_error(concat("the kernel has too few file descriptors left to start ranks (",
                                 error.code().message(), "); close some files, or raise ulimit -n"));
    }
}
} // namespace

agent_link::agent_link(const std::string& agent_program, const fs::path& folder, const cell_options& options,
                       const environment& variables)
    : m_folder(with_spare_descriptors(folder))
{
    try
    {
        m_socket.set(zmq::sockopt::linger, 0);
        // A ROUTER drops what it cannot queue. Queued chunks cost no memory, so it gets no limit.
        m_socket.set(zmq::sockopt::sndhwm, 0);
        m_socket.set(zmq::sockopt::rcvhwm, 32);
        m_socket.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(2 * limits::message));
        const auto command =
            options.on_slurm() ? listen_for_nodes(agent_program, options, variables) : listen_locally(agent_program);
        auto input = make_socket_pair();
        if (m_curve)
        {
            write_all(input.ours.get(), m_curve->credentials(), "cannot pass the keys to srun");
        }
        auto output = make_output_pipe();
        m_launcher = spawn(command, variables, {input.theirs.get(), output.theirs.get(), output.theirs.get()});
        m_launcher_pipe = std::move(output.ours);
    }
    catch (...)
    {
        remove_folder(m_folder);
        throw;
    }
}

agent_link::~agent_link()
{
    if (m_launcher != 0)
    {
        end_launcher(SIGTERM);
        wait_for(m_launcher);
    }
    remove_folder(m_folder);
}

strings agent_link::listen_locally(const std::string& agent_program)
{
    const auto path = (m_folder / "socket").string();
    if (path.size() >= sizeof(sockaddr_un::sun_path))
    {
        throw usage_error(concat("the temp folder's path is too long for a socket: ", path, " has ", path.size(),
                                 " bytes, and the limit is ", sizeof(sockaddr_un::sun_path) - 1,
                                 "; set TMPDIR to a shorter one"));
    }
    m_socket.bind("ipc://" + path);
    return {agent_program, "local", std::to_string(::getpid()), m_folder, "ipc://" + path};
}

strings agent_link::listen_for_nodes(const std::string& agent_program, const cell_options& options,
                                     const environment& variables)
{
    strings command{agent_program, "guard", std::to_string(::getpid()), m_folder};
    std::ranges::copy(srun_command(options, variables), std::back_inserter(command));
    const auto address = lookup(variables, "XEUS_DISTRIBUTED_ADDRESS");
    m_curve.emplace(m_context, m_socket);
    try
    {
        m_socket.bind(concat("tcp://", address.value_or("*"), ":*"));
    }
    catch (const zmq::error_t& error)
    {
        throw usage_error(concat("cannot listen for nodes on ", address.value_or("any address"), ": ", error.what()));
    }
    const auto endpoint = m_socket.get(zmq::sockopt::last_endpoint);
    command.insert(command.end(), {agent_program, "slurm", endpoint.substr(endpoint.rfind(':') + 1)});
    if (address)
    {
        command.push_back(*address);
    }
    return command;
}

void agent_link::send(int node, message outgoing)
{
    m_outbox.emplace_back(node, std::move(outgoing));
}

void agent_link::end_launcher(int signal) const
{
    if (m_launcher != 0)
    {
        ::kill(signal == SIGKILL ? -m_launcher : m_launcher, signal);
        ::kill(m_launcher, SIGCONT);
    }
}

void agent_link::wait(bool for_messages, time_point deadline)
{
    std::vector<zmq::pollitem_t> items{{nullptr, m_wakeup.get(), ZMQ_POLLIN, 0},
                                       {nullptr, m_launcher_pipe.get(), ZMQ_POLLIN, 0}};
    if (for_messages)
    {
        items.push_back({m_socket.handle(), 0, ZMQ_POLLIN, 0});
    }
    if (m_curve)
    {
        items.push_back({m_curve->requests().handle(), 0, ZMQ_POLLIN, 0});
    }
    zmq::poll(items, time_until(deadline));
    m_wakeup.clear();
    if (m_curve)
    {
        m_curve->authenticate();
    }
}

void agent_link::flush()
{
    for (auto& [node, outgoing] : std::exchange(m_outbox, {}))
    {
        const auto identity = std::to_string(node);
        m_socket.send(zmq::buffer(identity), zmq::send_flags::sndmore);
        try_send(m_socket, outgoing);
    }
}

std::optional<message> agent_link::receive(int& node, std::string& address)
{
    std::string sender;
    auto incoming = try_receive(m_socket, &sender);
    if (incoming)
    {
        node = static_cast<int>(to_integer(sender).value_or(-1));
        const char* peer = m_curve ? zmq_msg_gets(incoming->body.handle(), "Peer-Address") : nullptr;
        address = peer == nullptr ? "127.0.0.1" : peer;
    }
    return incoming;
}

std::optional<exit_status> agent_link::check_launcher()
{
    constexpr auto kept = 16 * limits::kib;
    read_waiting(m_launcher_pipe, m_launcher_output);
    m_launcher_output.erase(0, m_launcher_output.size() - std::min(m_launcher_output.size(), kept));
    // Only the guard and the agent or srun hold this pipe, and each cleans up before it exits.
    if (m_launcher_pipe || m_launcher == 0)
    {
        return std::nullopt;
    }
    return wait_for(std::exchange(m_launcher, 0));
}
} // namespace xdist
