#include <iostream>

#include <pybind11/embed.h>
#include <unistd.h>
#include <xeus-python/xdebugger.hpp>
#include <xeus-zmq/xcontrol_default_runner.hpp>
#include <xeus-zmq/xserver_zmq_split.hpp>
#include <xeus-zmq/xzmq_context.hpp>
#include <xeus/xhelper.hpp>
#include <xeus/xkernel.hpp>

#include "history.hpp"
#include "interpreter.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "platform/signals.hpp"
#include "rank_server.hpp"

namespace
{
using namespace xdist;

/// The interpreter installed beside this program, or else the one that it was built for.
std::string find_python()
{
    const auto beside = own_executable().parent_path() / "python";
    return fs::exists(beside) ? beside.string() : XDIST_PYTHON;
}

void start_python(const std::string& python)
{
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    // Python finds its library and sys.executable from this name.
    PyConfig_SetBytesString(&config, &config.program_name, python.c_str());
    // C's stdout would otherwise hold printf's text until the kernel ends.
    config.buffered_stdio = 0;
    py::initialize_interpreter(&config, 0, nullptr, false);
}

/// A kernel whose Jupyter server was killed can never be reached again, and its ranks would keep their GPUs.
void end_with_server()
{
    constexpr int number = stack_signal + 1;
    static const pid_t server = ::getppid();
    if (lookup(own_environment(), "JPY_PARENT_PID") != std::to_string(server))
    {
        return;
    }
    static_cast<void>(std::signal(number,
                                  [](int /*number*/)
                                  {
                                      if (::getppid() != server)
                                      {
                                          ::_exit(1);
                                      }
                                  }));
    signal_when_parent_ends(number);
}

int serve(const std::string& connection_file)
{
    // A signal would end one of xeus's threads with an exception. The shell runner unblocks signals in its own thread.
    const signals_blocked until_threads_have_started;
    // xeus's remarks would otherwise be captured into a cell.
    std::clog.setstate(std::ios_base::failbit);
    const auto configuration = xeus::load_configuration(connection_file);
    const auto python_program = find_python();
    end_with_server();
    start_python(python_program);

    auto owned = std::make_unique<interpreter>();
    auto& python = *owned;
    const auto make_server =
        [&](xeus::xcontext& context, const xeus::xconfiguration& config, nl::json::error_handler_t on_bad_text)
    {
        auto runner = std::make_unique<shell_runner>(python);
        auto& shell = *runner;
        auto inner = xeus::make_xserver_shell(context, config, on_bad_text,
                                              std::make_unique<xeus::xcontrol_default_runner>(), std::move(runner));
        return std::make_unique<rank_server>(std::move(inner), python, shell);
    };
    xeus::xkernel kernel(configuration, xeus::get_user_name(), xeus::make_zmq_context(), std::move(owned), make_server,
                         std::make_unique<ipython_history>(), nullptr, xpyt::make_python_debugger,
                         {{"python", python_program}}, nl::json::error_handler_t::replace);
    kernel.start();
    python.finalize();
    // xeus-python's destructors, static ones too, would use the interpreter that has just ended.
    ::_exit(0);
}
} // namespace

int main(int argc, char* argv[])
{
    try
    {
        if (xeus::should_print_version(argc, argv))
        {
            std::cout << "xdistributed " XDIST_VERSION "\n";
            return 0;
        }
        if (const auto connection_file = xeus::extract_filename(argc, argv); !connection_file.empty())
        {
            return serve(connection_file);
        }
        std::cerr << "usage: xdistributed -f CONNECTION_FILE\nJupyter starts this kernel: choose \"Python 3 "
                     "(Distributed)\".\n";
        return 2;
    }
    catch (const std::exception& error)
    {
        std::cerr << "xdistributed: " << error.what() << '\n';
        ::_exit(1);
    }
}
