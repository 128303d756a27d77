#include "interpreter.hpp"

#include <csignal>
#include <optional>

#include <pybind11/stl.h>
#include <unistd.h>
#include <xeus/xhelper.hpp>
#include <xeus/xinput.hpp>

namespace xdist
{
namespace
{
/// Returns nothing if a signal ended the wait.
std::optional<std::string> ask_user(const std::string& prompt, bool password)
{
    const py::gil_scoped_release other_threads_go_on;
    try
    {
        return xeus::blocking_input_request(prompt, password);
    }
    catch (const std::exception&)
    {
        xeus::get_interpreter().register_input_handler(nullptr);
        return std::nullopt;
    }
}
} // namespace

interpreter::interpreter() : xpyt::interpreter(false) {}

void interpreter::instanciate_ipython_shell()
{
    m_ipython_shell_app = py::module_::import("xeus_distributed.kernel.app").attr("KernelApp")();
}

void interpreter::configure_impl()
{
    xpyt::interpreter::configure_impl();
    const py::gil_scoped_acquire held;
    m_ipython_shell_app.attr("connect")(py::cpp_function(ask_user),
                                        py::cpp_function([this](const std::string& name, const std::string& value,
                                                                const std::vector<std::string>& traceback)
                                                         { publish_execution_error(name, value, traceback); }));
    m_ipython_shell.attr("take_widget_events") =
        py::cpp_function([this](const py::function& take) { take_widget_events(take); });
    m_ipython_shell.attr("publish_debug_event") =
        py::cpp_function([this](const std::string& event) { front_end.publish_debug_event(nl::json::parse(event)); });
}

void interpreter::take_widget_events(const py::function& take) const
{
    front_end.take_widget_events(
        [&](const xeus::xmessage& message)
        {
            py::list buffers;
            for (const auto& buffer : message.buffers())
            {
                buffers.append(py::bytes(buffer.data(), buffer.size()));
            }
            return take(message.content().dump(), buffers).cast<bool>();
        });
}

nl::json interpreter::ask_debugger(const char* method, const nl::json& request, const nl::json& reply)
{
    const py::gil_scoped_acquire held;
    try
    {
        const auto answer = m_ipython_shell.attr("rank_debugger").attr(method)(request.dump(), reply.dump());
        return nl::json::parse(answer.cast<std::string>());
    }
    catch (py::error_already_set& error)
    {
        error.discard_as_unraisable("the debugger of the ranks");
        return nullptr;
    }
}

void interpreter::idle(int shell_fd, int controller_fd)
{
    const py::gil_scoped_acquire held;
    try
    {
        m_ipython_shell_app.attr("cells").attr("idle")(shell_fd, controller_fd);
    }
    catch (py::error_already_set& error)
    {
        error.discard_as_unraisable("the kernel's event loop");
    }
}

void interpreter::execute_request_impl(send_reply_callback reply, int /*execution_count*/, const std::string& code,
                                       xeus::execute_request_config config, nl::json user_expressions)
{
    nl::json content;
    {
        const py::gil_scoped_acquire held;
        // Every request gets a reply, whatever goes wrong.
        try
        {
            const auto answer = m_ipython_shell_app.attr("cells").attr("execute")(
                code, config.silent, config.store_history, config.allow_stdin, user_expressions.dump());
            content = nl::json::parse(answer.cast<std::string>());
            m_cells_counted = m_ipython_shell.attr("execution_count").cast<int>() - 1;
        }
        catch (const py::error_already_set& error)
        {
            content = xeus::create_error_reply(error.type().attr("__name__").cast<std::string>(), "", {error.what()});
            publish_execution_error(content["ename"], "", content["traceback"]);
        }
        catch (const std::exception& error)
        {
            content = xeus::create_error_reply("KernelError", error.what(), {error.what()});
        }
    }
    reply(std::move(content));
}

nl::json interpreter::kernel_info_request_impl()
{
    auto info = xpyt::interpreter::kernel_info_request_impl();
    info["implementation"] = "xeus-distributed";
    info["implementation_version"] = XDIST_VERSION;
    info["banner"] = "xeus-distributed " XDIST_VERSION " on Python " PY_VERSION ". Try %%distributed?";
    return info;
}

nl::json interpreter::shutdown_request_impl(bool restart)
{
    return xeus::create_shutdown_reply(restart);
}

nl::json interpreter::interrupt_request_impl()
{
    ::kill(::getpid(), SIGINT);
    return xeus::create_interrupt_reply();
}

void interpreter::set_request_context(xeus::xrequest_context context)
{
    const py::gil_scoped_acquire held;
    m_context = std::move(context);
}

const xeus::xrequest_context& interpreter::get_request_context() const noexcept
{
    return m_context;
}

void interpreter::finalize()
{
    m_release_gil.reset();
    Py_FinalizeEx();
}
} // namespace xdist
