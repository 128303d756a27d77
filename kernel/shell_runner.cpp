#include "shell_runner.hpp"

#include "platform/signals.hpp"

namespace xdist
{
void shell_runner::read_ahead(const std::function<bool(const xeus::xmessage&)>& take)
{
    const signals_blocked uninterrupted;
    while (auto request = read_shell(poll_channels(0)))
    {
        if (!take(*request))
        {
            m_read_ahead.push_back(std::move(*request));
        }
    }
}

void shell_runner::run_impl()
{
    // main() blocked signals for the sake of xeus's threads, which have all started by now.
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    while (true)
    {
        if (!m_read_ahead.empty())
        {
            auto earlier = std::move(m_read_ahead.front());
            m_read_ahead.pop_front();
            notify_shell_listener(std::move(earlier));
            continue;
        }
        std::optional<xeus::xmessage> request;
        std::optional<std::string> command;
        optional_channel ready;
        {
            const signals_blocked uninterrupted;
            ready = poll_channels(0);
            request = read_shell(ready);
            command = read_controller(ready);
        }
        if (request)
        {
            notify_shell_listener(std::move(*request));
        }
        else if (command)
        {
            const bool stopping = *command == "stop";
            auto reply = stopping ? *command : notify_internal_listener(*command);
            const signals_blocked uninterrupted;
            send_controller(std::move(reply));
            if (stopping)
            {
                return;
            }
        }
        else if (!ready)
        {
            // ZeroMQ's descriptors signal only changes, so they may be waited on only after a poll found nothing.
            m_python.idle(get_shell_fd(), get_shell_controller_fd());
        }
    }
}
} // namespace xdist
