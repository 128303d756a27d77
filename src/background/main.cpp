#include <iostream>

#include <unistd.h>

#include "background/control_server.hpp"

namespace
{
using namespace xdist;

/// Leaves the kernel's children and its session, since Jupyter ends both with the kernel.
void leave_the_kernel()
{
    const pid_t child = ::fork();
    if (child < 0)
    {
        throw_errno("cannot start the job's supervisor");
    }
    if (child > 0)
    {
        ::_exit(0);
    }
    ::setsid();
}

void supervise(kernel_connection& starter, const std::string& agent_program)
{
    leave_the_kernel();
    const signal_queue signals{SIGTERM, SIGINT};
    const auto message = starter.await(never);
    if (!message)
    {
        return;
    }
    job_runner runner(std::get<to_background::cell>(*message), agent_program);
    const control_server server(runner, signals);
    starter.send(from_background::accepted{});
    runner.run();
}

int run(const std::string& agent_program)
{
    close_inherited_descriptors();
    raise_descriptor_limit();
    // A write past `ulimit -f` has to fail like a write to a full disk, and not end the process.
    for (const int number : {SIGPIPE, SIGHUP, SIGXFSZ})
    {
        static_cast<void>(std::signal(number, SIG_IGN));
    }
    kernel_connection starter(descriptor(STDIN_FILENO, "there is no standard input"));
    try
    {
        supervise(starter, agent_program);
        return 0;
    }
    catch (const std::exception& error)
    {
        starter.send(from_background::refused{error.what()});
        return 1;
    }
}
} // namespace

int main(int argc, char* argv[])
{
    try
    {
        if (argc == 2)
        {
            return run(argv[1]);
        }
        std::cerr << "The kernel starts this program for a cell with background=; it is not for use by hand.\n";
        return 2;
    }
    catch (const std::exception& error)
    {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
