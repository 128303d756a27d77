#pragma once

#include "conforming_server.hpp"
#include "shell_runner.hpp"

namespace xdist
{
/// Lets the front end reach a running cell's ranks: their widgets, and their debuggers.
class __attribute__((visibility("hidden"))) rank_server : public conforming_server
{
public:
    rank_server(std::unique_ptr<xeus::xserver> inner, interpreter& python, shell_runner& shell);

private:
    void on_control_message(xeus::xmessage message) override;
    void send_control_impl(xeus::xmessage message) override;
    void take_widget_events(const interpreter::event_taker& take);

    interpreter& m_python;
    shell_runner& m_shell;
    /// The debug request that xeus is answering. Only the control thread uses this member.
    nl::json m_debug_request;
};
} // namespace xdist
