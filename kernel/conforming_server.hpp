#pragma once

#include <set>

#include "capturing_server.hpp"
#include "shell_runner.hpp"

namespace xdist
{
xeus::xmessage with_content(const xeus::xmessage& message, nl::json content);

/// Corrects xeus where it departs from the Jupyter protocol, or from what front ends know from ipykernel.
class __attribute__((visibility("hidden"))) conforming_server : public capturing_server
{
public:
    conforming_server(std::unique_ptr<xeus::xserver> inner, interpreter& python, shell_runner& shell);

protected:
    void on_control_message(xeus::xmessage message) override;
    void publish_state(const nl::json& request_header, const char* state, xeus::channel channel = xeus::channel::SHELL);

private:
    void on_shell_message(xeus::xmessage message) override;
    void on_stdin_message(xeus::xmessage message) override;

    void send_shell_impl(xeus::xmessage message) override;
    void send_stdin_impl(xeus::xmessage message) override;
    void publish_impl(xeus::xpub_message message, xeus::channel channel) override;
    void abort_queue_impl(const listener& refuse, long polling_interval) override;

    void reply(const xeus::xmessage& request, nl::json content);

    interpreter& m_python;
    shell_runner& m_shell;
    /// The ids of the requests that are being handled and have had no reply.
    std::set<nl::json> m_unanswered;
    bool m_cell_is_counted = false;
    /// The id of the input request that waits for its answer, or null.
    nl::json m_prompt;
};
} // namespace xdist
