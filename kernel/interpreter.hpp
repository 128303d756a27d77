#pragma once

#include <xeus-python/xinterpreter.hpp>
#include <xeus/xmessage.hpp>

namespace xdist
{
/// xeus-python's interpreter with our shell, and with cells run inside an event loop. This is the only class that
/// touches xeus-python's interpreter, whose interface changes between releases.
class __attribute__((visibility("hidden"))) interpreter : public xpyt::interpreter
{
public:
    /// Returns whether the event was for a rank's widget.
    using event_taker = std::function<bool(const xeus::xmessage&)>;
    struct front_end_calls
    {
        std::function<void(const event_taker&)> take_widget_events;
        std::function<void(const nl::json&)> publish_debug_event;
    };

    interpreter();

    /// The server sets these callbacks before the kernel starts.
    front_end_calls front_end;
    /// Calls `method` of the ranks' debugger, from the control thread. Null means that the debugger has nothing to say.
    nl::json ask_debugger(const char* method, const nl::json& request, const nl::json& reply);
    const nl::json& request_header() const { return m_context.header(); }

    /// Runs Python's event loop until either descriptor is readable.
    void idle(int shell_fd, int controller_fd);
    /// xeus sets the context for cells only, and widgets' events need a context too.
    void set_request_context(xeus::xrequest_context context) override;
    /// The number in the last cell's In[n].
    int cells_counted() const { return m_cells_counted; }
    /// Ends Python as the end of a script does.
    void finalize();

private:
    void take_widget_events(const py::function& take) const;
    void configure_impl() override;
    void instanciate_ipython_shell() override;
    void execute_request_impl(send_reply_callback reply, int execution_count, const std::string& code,
                              xeus::execute_request_config config, nl::json user_expressions) override;
    nl::json kernel_info_request_impl() override;
    nl::json shutdown_request_impl(bool restart) override;
    nl::json interrupt_request_impl() override;
    const xeus::xrequest_context& get_request_context() const noexcept override;

    /// Guarded by the GIL. All threads share one context, so that their output lands under the current cell.
    xeus::xrequest_context m_context;
    int m_cells_counted = 0;
};
} // namespace xdist
