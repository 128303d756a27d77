#pragma once

#include <array>
#include <string>
#include <vector>

#include "platform/descriptor.hpp"
#include "platform/process.hpp"

namespace xdist
{
/// One child of the agent. Its descriptors 1 and 2 are its output, 3 takes Python stack dumps,
/// and 4 carries lines of JSON both ways.
class rank_process
{
public:
    static constexpr std::size_t stream_count = 3;

    rank_process(const strings& command, const environment& variables);

    pid_t pid() const { return m_pid; }
    /// -1 once closed.
    int stream(std::size_t index) const { return m_streams.at(index).get(); }
    int control() const { return m_control.get(); }

    std::string read_stream(std::size_t index);
    /// The whole lines that have come. Throws `protocol_error` past the size limit.
    strings read_reports();

    /// Queues a line, so that a rank which has stopped reading cannot block the agent.
    void tell(const std::string& line);
    bool has_untold() const { return !m_untold.empty(); }
    void keep_telling();

private:
    pid_t m_pid = 0;
    std::array<descriptor, stream_count> m_streams;
    descriptor m_control;
    std::string m_unfinished_report;
    std::string m_untold;
};
} // namespace xdist
