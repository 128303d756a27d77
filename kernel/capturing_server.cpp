#include "capturing_server.hpp"

#include <unistd.h>

#include "output/rank_logs.hpp"
#include "platform/signals.hpp"

namespace xdist
{
capturing_server::capturing_server(std::unique_ptr<xeus::xserver> inner,
                                   std::function<void(const xeus::xmessage&)> on_request)
    : m_inner(std::move(inner)), m_on_request(std::move(on_request)), m_pid(::getpid())
{
    m_inner->register_shell_listener([this](xeus::xmessage message) { on_shell_message(std::move(message)); });
    m_inner->register_control_listener([this](xeus::xmessage message) { on_control_message(std::move(message)); });
    m_inner->register_stdin_listener([this](xeus::xmessage message) { on_stdin_message(std::move(message)); });
    m_inner->register_internal_listener([this](nl::json message)
                                        { return notify_internal_listener(std::move(message)); });
}

void capturing_server::on_shell_message(xeus::xmessage message)
{
    const auto type = message.header().value("msg_type", "");
    const bool is_comm = type == "comm_msg" || type == "comm_open" || type == "comm_close";
    nl::json cell;
    if (is_comm || type == "execute_request")
    {
        cell = set_parent(message.header());
        m_on_request(message);
    }
    notify_shell_listener(std::move(message));
    // After a widget's event, what background threads print belongs to the last cell again.
    if (is_comm)
    {
        set_parent(std::move(cell));
    }
}

nl::json capturing_server::set_parent(nl::json parent)
{
    const signals_blocked uninterrupted;
    const std::scoped_lock held(m_lock);
    drain();
    return std::exchange(m_parent, std::move(parent));
}

void capturing_server::drain()
{
    if (m_capture)
    {
        m_capture->drain();
    }
}

xeus::xcontrol_messenger& capturing_server::get_control_messenger_impl()
{
    return m_inner->get_control_messenger();
}

void capturing_server::send_shell_impl(xeus::xmessage message)
{
    // ZeroMQ gives up a send that a signal interrupts.
    const signals_blocked uninterrupted;
    m_inner->send_shell(std::move(message));
}

void capturing_server::send_control_impl(xeus::xmessage message)
{
    m_inner->send_control(std::move(message));
}

void capturing_server::send_stdin_impl(xeus::xmessage message)
{
    {
        const signals_blocked uninterrupted;
        const std::scoped_lock held(m_lock);
        drain();
    }
    m_inner->send_stdin(std::move(message));
}

void capturing_server::publish_impl(xeus::xpub_message message, xeus::channel channel)
{
    // A fork has neither the sockets' threads nor a lock that it can trust.
    if (::getpid() != m_pid)
    {
        return;
    }
    const signals_blocked uninterrupted;
    const std::scoped_lock held(m_lock);
    if (channel == xeus::channel::SHELL)
    {
        drain();
    }
    m_inner->publish(std::move(message), channel);
}

void capturing_server::start_impl(xeus::xpub_message message)
{
    m_identity = message.header();
    {
        const std::scoped_lock held(m_lock);
        m_capture.emplace(m_lock,
                          [this](std::size_t stream, const std::string& text)
                          {
                              m_inner->publish(
                                  make_message("stream", m_parent, {{"name", stream_names.at(stream)}, {"text", text}}),
                                  xeus::channel::SHELL);
                          });
    }
    m_inner->start(std::move(message));
    m_capture.reset();
}

void capturing_server::abort_queue_impl(const listener& take, long polling_interval)
{
    const signals_blocked uninterrupted;
    m_inner->abort_queue(take, polling_interval);
}

void capturing_server::stop_impl()
{
    m_inner->stop();
}

void capturing_server::update_config_impl(xeus::xkernel_configuration& config) const
{
    m_inner->update_config(config);
}

nl::json capturing_server::make_header(const std::string& type) const
{
    return xeus::make_header(type, m_identity.at("username"), m_identity.at("session"));
}

xeus::xpub_message capturing_server::make_message(const std::string& type, const nl::json& parent,
                                                  nl::json content) const
{
    return {type, make_header(type), parent, nl::json::object(), std::move(content), {}};
}
} // namespace xdist
