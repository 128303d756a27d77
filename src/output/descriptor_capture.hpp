#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "platform/descriptor.hpp"

namespace xdist
{
/// Takes over this process's descriptors 1 and 2, and hands what anyone writes there to a sink in batches of valid
/// UTF-8. Its thread needs no interpreter lock, so a writer that holds that lock cannot deadlock.
class descriptor_capture
{
public:
    /// Called with `lock` held. `stream` is 0 for stdout and 1 for stderr.
    using sink = std::function<void(std::size_t stream, const std::string& text)>;

    descriptor_capture(std::mutex& lock, sink deliver);
    descriptor_capture(const descriptor_capture&) = delete;
    descriptor_capture& operator=(const descriptor_capture&) = delete;
    /// Gives the descriptors back.
    ~descriptor_capture();

    /// Delivers all that was written before the call. The caller holds the lock.
    void drain();

private:
    struct captured
    {
        descriptor original;
        descriptor pipe;
        std::string unsent;
    };

    void watch();

    std::mutex& m_lock;
    sink m_deliver;
    std::array<captured, 2> m_streams;
    wakeup m_wakeup;
    std::atomic<bool> m_stopping = false;
    std::thread m_thread;
};
} // namespace xdist
