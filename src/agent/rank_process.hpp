#pragma once

#include <array>
#include <string>
#include <vector>

#include "messages/agent_messages.hpp"
#include "platform/descriptor.hpp"
#include "platform/process.hpp"

namespace xdist
{
/// One process of the agent's, forked by a template or else spawned. Its descriptors 1 and 2 are its output, 3 takes
/// Python stack dumps, and 4 carries messages both ways.
class rank_process
{
public:
    static constexpr std::size_t stream_count = 3;

    /// `wanted.variables` is the whole environment. Throws if the process cannot be spawned.
    explicit rank_process(to_agent::spawn wanted);

    /// Returns 0 while a template has yet to fork the process. Messages wait until then, and signals are dropped.
    pid_t pid() const { return m_pid; }
    /// The link to a forked process's keeper, or -1.
    int keeper() const { return m_keeper.get(); }
    /// Reads the link, and returns the process's end once that is known. Throws as the constructor does.
    std::optional<exit_status> hear_from_keeper();
    /// The link stays open for as long as the process's descendants may live.
    descriptor take_keeper() { return std::move(m_keeper); }
    /// Returns -1 once the stream is closed.
    int stream(std::size_t index) const { return m_streams.at(index).get(); }
    int control() const { return m_control.get(); }

    std::string read_stream(std::size_t index);
    /// The whole messages that have come. Throws `protocol_error` past the size limit.
    std::vector<shared_bytes> read_reports();

    /// Queues a message, so that a rank which has stopped reading cannot block the agent.
    void tell(const shared_bytes& message);
    bool has_unsent() const { return m_pid != 0 && !m_unsent.empty(); }
    void keep_sending();

    /// SIGINT and the stack signal go to the rank's main thread. Other signals go to the rank's children too.
    void send_signal(int number) const;

private:
    void start();

    to_agent::spawn m_wanted;
    /// A template drops an order when it has to start again, as it does after a package has changed.
    int m_tries_left = 8;
    descriptor m_keeper;
    std::string m_heard;
    pid_t m_keeper_pid = 0;
    pid_t m_pid = 0;
    std::array<descriptor, stream_count> m_streams;
    descriptor m_control;
    message_splitter m_reports;
    std::string m_unsent;
};
} // namespace xdist
