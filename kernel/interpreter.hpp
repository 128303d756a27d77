#pragma once

#include <xeus-python/xinterpreter.hpp>

namespace xdist
{
/// xeus-python's interpreter with our shell, and with cells run inside an event loop.
/// This is the only class that touches xeus-python's own, whose interface changes between releases.
class __attribute__((visibility("hidden"))) interpreter : public xpyt::interpreter
{
public:
    interpreter();

    /// Runs Python's event loop until either descriptor is readable.
    void idle(int shell_fd, int controller_fd);
    /// xeus does this for cells only, and widgets need it for their events too.
    void set_request_context(xeus::xrequest_context context) override;
    /// The number in the last cell's In[n].
    int cells_counted() const { return m_cells_counted; }
    /// Ends Python as the end of a script does.
    void finalize();

private:
    void configure_impl() override;
    void instanciate_ipython_shell() override;
    void execute_request_impl(send_reply_callback reply, int execution_count, const std::string& code,
                              xeus::execute_request_config config, nl::json user_expressions) override;
    nl::json kernel_info_request_impl() override;
    nl::json shutdown_request_impl(bool restart) override;
    nl::json interrupt_request_impl() override;
    const xeus::xrequest_context& get_request_context() const noexcept override;

    /// Guarded by the GIL. One for all threads, so that their output lands under the current cell.
    xeus::xrequest_context m_context;
    int m_cells_counted = 0;
};
} // namespace xdist
