#pragma once

#include "messages/shared_bytes.hpp"
#include "platform/time.hpp"
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

namespace xdist
{
/// Letters between a job's ranks and the notebook's widgets and debugger, in cells and between them.
/// Any thread may use it, also after the job has ended.
class mailbox
{
public:
    struct letter
    {
        int process = 0;
        /// One without a topic says that the process has ended.
        std::string topic;
        shared_bytes content;
    };

    /// For the notebook.
    std::vector<letter> take_received();
    /// Returns when there is a letter, or at the deadline. False once there will never be another.
    bool wait(time_point deadline);
    void send(letter outgoing);

    /// For the job. `wake` is called when it has something to do, until `close`.
    void open(std::function<void()> wake);
    void close();
    void receive(letter incoming);
    std::vector<letter> take_outgoing();
    bool is_full() const;

private:
    mutable std::mutex m_lock;
    std::condition_variable m_changed;
    std::function<void()> m_wake;
    std::vector<letter> m_received;
    std::size_t m_received_bytes = 0;
    std::vector<letter> m_outgoing;
};
} // namespace xdist
