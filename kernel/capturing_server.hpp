#pragma once

#include <mutex>
#include <optional>

#include <xeus/xserver.hpp>

#include "output/descriptor_capture.hpp"

namespace xdist
{
/// Wraps xeus-zmq's server to publish what the process writes to descriptors 1 and 2. Every other message
/// passes through here too, so text always goes out before the display, result or idle that followed it.
class capturing_server : public xeus::xserver
{
public:
    /// `on_request` sees each shell message that can run user code, before xeus does.
    capturing_server(std::unique_ptr<xeus::xserver> inner, std::function<void(const xeus::xmessage&)> on_request);

protected:
    virtual void on_shell_message(xeus::xmessage message);
    virtual void on_control_message(xeus::xmessage message) { notify_control_listener(std::move(message)); }
    virtual void on_stdin_message(xeus::xmessage message) { notify_stdin_listener(std::move(message)); }

    void send_shell_impl(xeus::xmessage message) override;
    void send_control_impl(xeus::xmessage message) override;
    void send_stdin_impl(xeus::xmessage message) override;
    void publish_impl(xeus::xpub_message message, xeus::channel channel) override;
    void abort_queue_impl(const listener& take, long polling_interval) override;

    xeus::xpub_message make_message(const std::string& type, const nl::json& parent, nl::json content) const;
    nl::json make_header(const std::string& type) const;

private:
    xeus::xcontrol_messenger& get_control_messenger_impl() override;
    void start_impl(xeus::xpub_message message) override;
    void stop_impl() override;
    void update_config_impl(xeus::xkernel_configuration& config) const override;

    nl::json set_parent(nl::json parent);
    void drain();

    std::unique_ptr<xeus::xserver> m_inner;
    std::function<void(const xeus::xmessage&)> m_on_request;
    pid_t m_pid;
    /// Guards the shell's publishing socket, which the capture thread and users' threads share.
    std::mutex m_lock;
    nl::json m_identity;
    nl::json m_parent = nl::json::object();
    std::optional<descriptor_capture> m_capture;
};
} // namespace xdist
