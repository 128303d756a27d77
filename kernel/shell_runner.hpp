#pragma once

#include <xeus-zmq/xshell_runner.hpp>

#include "interpreter.hpp"

namespace xdist
{
/// xeus-zmq's shell loop, except that it waits inside Python's event loop, so asyncio tasks go on between cells.
class shell_runner : public xeus::xshell_runner
{
public:
    explicit shell_runner(interpreter& python) : m_python(python) {}

private:
    void run_impl() override;

    interpreter& m_python;
};
} // namespace xdist
