#pragma once

#include <future>

#include "devices/inventory.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// Samples the GPUs on another thread. A busy driver can take seconds to answer, and must not hold up
/// an interrupt or a heartbeat.
class device_watch
{
public:
    /// Returns the last complete sample, which is empty at first, and starts the next sample.
    const inventory& latest(const environment& variables)
    {
        if (m_next.valid() && m_next.wait_for(0s) == std::future_status::ready)
        {
            m_latest = m_next.get();
        }
        if (!m_next.valid())
        {
            m_next = std::async(std::launch::async, discover_devices, variables);
        }
        return m_latest;
    }

private:
    inventory m_latest;
    std::future<inventory> m_next;
};
} // namespace xdist
