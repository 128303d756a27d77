#include "rank_server.hpp"

namespace xdist
{
rank_server::rank_server(std::unique_ptr<xeus::xserver> inner, interpreter& python, shell_runner& shell)
    : conforming_server(std::move(inner), python, shell), m_python(python), m_shell(shell)
{
    python.front_end = {.take_widget_events = std::bind_front(&rank_server::take_widget_events, this),
                        .publish_debug_event = [this](const nl::json& event)
                        { publish(make_message("debug_event", nl::json::object(), event), xeus::channel::SHELL); }};
}

void rank_server::take_widget_events(const interpreter::event_taker& take)
{
    m_shell.read_ahead(
        [&](const xeus::xmessage& message)
        {
            if (message.header().value("msg_type", "") != "comm_msg" || !take(message))
            {
                return false;
            }
            // A widget sends nothing more until it has seen an idle status. The cell is still busy, though.
            publish_state(message.header(), "busy");
            publish_state(message.header(), "idle");
            publish_state(m_python.request_header(), "busy");
            return true;
        });
}

void rank_server::on_control_message(xeus::xmessage message)
{
    if (message.header().value("msg_type", "") == "debug_request")
    {
        m_debug_request = message.content();
        if (auto answer = m_python.ask_debugger("answer", m_debug_request, nullptr); !answer.is_null())
        {
            publish_state(message.header(), "busy", xeus::channel::CONTROL);
            conforming_server::send_control_impl(xeus::xmessage(message.identities(), make_header("debug_reply"),
                                                                message.header(), nl::json::object(), std::move(answer),
                                                                {}));
            publish_state(message.header(), "idle", xeus::channel::CONTROL);
            return;
        }
    }
    conforming_server::on_control_message(std::move(message));
}

void rank_server::send_control_impl(xeus::xmessage message)
{
    if (message.header().value("msg_type", "") == "debug_reply")
    {
        if (auto amended = m_python.ask_debugger("amend", m_debug_request, message.content()); !amended.is_null())
        {
            message = with_content(message, std::move(amended));
        }
    }
    conforming_server::send_control_impl(std::move(message));
}
} // namespace xdist
