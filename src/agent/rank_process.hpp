#pragma once

#include <array>
#include <string>
#include <vector>

#include "messages/raw_message.hpp"
#include "platform/descriptor.hpp"
#include "platform/process.hpp"

namespace xdist
{
/// One child of the agent. Its descriptors 1 and 2 are its output, 3 takes Python stack dumps,
/// and 4 carries messages both ways.
class rank_process
{
public:
    static constexpr std::size_t stream_count = 3;

    rank_process(const strings& command, const environment& variables);

    pid_t pid() const { return m_pid; }
    /// Returns -1 once the stream is closed.
    int stream(std::size_t index) const { return m_streams.at(index).get(); }
    int control() const { return m_control.get(); }

    std::string read_stream(std::size_t index);
    /// The whole messages that have come. Throws `protocol_error` past the size limit.
    std::vector<shared_bytes> read_reports();

    /// Queues a message, so that a rank which has stopped reading cannot block the agent.
    void tell(const shared_bytes& message);
    bool has_unsent() const { return !m_unsent.empty(); }
    void keep_sending();

    /// SIGINT and the stack signal go to the rank's main thread. Other signals go to the rank's children too.
    void send_signal(int number) const;

private:
    pid_t m_pid = 0;
    std::array<descriptor, stream_count> m_streams;
    descriptor m_control;
    message_splitter m_reports;
    std::string m_unsent;
};
} // namespace xdist
