#pragma once

#include "messages/shared_bytes.hpp"
#include "platform/time.hpp"
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

namespace xdist
{
/// Messages between a job's ranks and the notebook's widgets and debugger, in cells and between them. Any thread may
/// use the queue, also after the job has ended.
class front_end_queue
{
public:
    struct entry
    {
        int process = 0;
        /// An entry without a topic says that the process has ended.
        std::string topic;
        shared_bytes content;
    };

    /// The next three methods are for the notebook.
    std::vector<entry> take_received();
    /// Returns when there is a message for the front end, or at the deadline. False once no more messages can come.
    bool wait(time_point deadline);
    void send(entry outgoing);

    /// The methods below are for the job. `wake` is called when the job has something to do, until `close`.
    void open(std::function<void()> wake);
    void close();
    void receive(entry incoming);
    std::vector<entry> take_outgoing();
    bool is_full() const;

private:
    mutable std::mutex m_lock;
    std::condition_variable m_changed;
    std::function<void()> m_wake;
    std::vector<entry> m_received;
    std::size_t m_received_bytes = 0;
    std::vector<entry> m_outgoing;
};
} // namespace xdist
