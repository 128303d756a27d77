#pragma once

#include <atomic>

#include "background/connection.hpp"
#include "background/job_runner.hpp"
#include "platform/signals.hpp"

namespace xdist
{
/// Serves the kernels and terminals that connect to a background job. Each has a thread, so none can stall the job.
class control_server
{
public:
    /// Turns each of the `signals` into a Stop, so that a shutdown of the machine still saves the ranks' results.
    control_server(job_runner& runner, const signal_queue& signals);
    control_server(const control_server&) = delete;
    control_server& operator=(const control_server&) = delete;
    ~control_server();

private:
    void accept_until_closed();
    void serve(descriptor socket);
    void obey(kernel_connection& kernel, const to_background::message& message);
    void run_inside(kernel_connection& kernel, const to_background::cell& sent);
    void obey_inside(const to_background::message& message);

    job_runner& m_runner;
    const signal_queue& m_signals;
    std::atomic<bool> m_is_closing = false;
    wakeup m_closing;
    std::thread m_thread;
};
} // namespace xdist
