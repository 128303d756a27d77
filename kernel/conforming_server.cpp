#include "conforming_server.hpp"

#include <xeus/xhelper.hpp>

namespace xdist
{
namespace
{
nl::json field(const nl::json& object, const char* name)
{
    return object.contains(name) ? object[name] : nl::json();
}

std::string type_of(const xeus::xmessage_base& message)
{
    const auto type = field(message.header(), "msg_type");
    return type.is_string() ? type.get<std::string>() : "";
}

/// The protocol says to tolerate unknown message types. xeus would complain of them on stderr, which shows in a cell.
bool is_known(const xeus::xmessage& message)
{
    static const std::set<std::string> types{
        "execute_request",   "complete_request",  "inspect_request", "history_request", "is_complete_request",
        "comm_info_request", "comm_open",         "comm_close",      "comm_msg",        "kernel_info_request",
        "shutdown_request",  "interrupt_request", "debug_request"};
    return types.contains(type_of(message));
}
} // namespace

xeus::xmessage with_content(const xeus::xmessage& message, nl::json content)
{
    return {message.identities(), message.header(),   message.parent_header(),
            message.metadata(),   std::move(content), {}};
}

conforming_server::conforming_server(std::unique_ptr<xeus::xserver> inner, interpreter& python, shell_runner& shell)
    : capturing_server(std::move(inner), [&python](const xeus::xmessage& request)
                       { python.set_request_context({request.header(), request.identities()}); }),
      m_python(python), m_shell(shell)
{
}

void conforming_server::on_shell_message(xeus::xmessage message)
{
    const auto type = type_of(message);
    if (!is_known(message))
    {
        return;
    }
    if (!type.ends_with("_request") || type == "debug_request")
    {
        capturing_server::on_shell_message(std::move(message));
        return;
    }
    auto content = message.content();
    if (type == "execute_request" && content.is_object())
    {
        content.emplace("stop_on_error", true);
        m_cell_is_counted = field(content, "store_history") != false;
    }
    const auto id = field(message.header(), "msg_id");
    m_unanswered.insert(id);
    capturing_server::on_shell_message(with_content(message, std::move(content)));
    // When a request's handler throws, xeus sends no reply, and for a cell no idle status either.
    if (m_unanswered.contains(id))
    {
        reply(message, xeus::create_error_reply("KernelError", "the kernel could not handle this " + type));
        if (type == "execute_request")
        {
            publish_state(message.header(), "idle");
        }
    }
}

void conforming_server::on_control_message(xeus::xmessage message)
{
    if (is_known(message))
    {
        notify_control_listener(std::move(message));
    }
}

void conforming_server::send_shell_impl(xeus::xmessage message)
{
    m_unanswered.erase(field(message.parent_header(), "msg_id"));
    // xeus also counts the cells that store no history, and would drift away from IPython's In[n] and Out[n].
    if (type_of(message) == "execute_reply")
    {
        auto content = message.content();
        content["execution_count"] = m_python.cells_counted();
        message = with_content(message, std::move(content));
    }
    capturing_server::send_shell_impl(std::move(message));
}

void conforming_server::publish_impl(xeus::xpub_message message, xeus::channel channel)
{
    if (type_of(message) == "execute_input")
    {
        auto content = message.content();
        content["execution_count"] = m_python.cells_counted() + (m_cell_is_counted ? 1 : 0);
        message = make_message("execute_input", message.parent_header(), std::move(content));
    }
    capturing_server::publish_impl(std::move(message), channel);
}

void conforming_server::send_stdin_impl(xeus::xmessage message)
{
    m_prompt = field(message.header(), "msg_id");
    capturing_server::send_stdin_impl(std::move(message));
    // xeus reads an answer only after a send, so a dummy request goes to an unknown peer, and the ROUTER drops it.
    while (!m_prompt.is_null())
    {
        const auto none = nl::json::object();
        capturing_server::send_stdin_impl(
            xeus::xmessage({xeus::new_xguid()}, make_header("input_request"), none, none, none, {}));
    }
}

void conforming_server::on_stdin_message(xeus::xmessage message)
{
    // A late answer to an interrupted prompt, a password perhaps, must not answer the current prompt.
    const auto& parent = message.parent_header();
    if (field(parent, "msg_type") != "input_request" || field(parent, "msg_id") == m_prompt)
    {
        m_prompt = nullptr;
        notify_stdin_listener(std::move(message));
    }
}

void conforming_server::abort_queue_impl(const listener& /*refuse*/, long /*polling_interval*/)
{
    // xeus's own abort would answer "error" with no idle status, and drop widgets' messages too.
    auto queued = m_shell.take_read_ahead();
    capturing_server::abort_queue_impl([&](xeus::xmessage request) { queued.push_back(std::move(request)); }, 1);
    for (auto& request : queued)
    {
        if (type_of(request) != "execute_request")
        {
            on_shell_message(std::move(request));
            continue;
        }
        publish_state(request.header(), "busy");
        reply(request, {{"status", "aborted"}});
        publish_state(request.header(), "idle");
    }
}

void conforming_server::reply(const xeus::xmessage& request, nl::json content)
{
    const auto type = type_of(request);
    send_shell(xeus::xmessage(request.identities(), make_header(type.substr(0, type.rfind('_')) + "_reply"),
                              request.header(), nl::json::object(), std::move(content), {}));
}

void conforming_server::publish_state(const nl::json& request_header, const char* state, xeus::channel channel)
{
    publish(make_message("status", request_header, {{"execution_state", state}}), channel);
}
} // namespace xdist
