#pragma once

#include <deque>

#include <xeus-zmq/xshell_runner.hpp>

#include "interpreter.hpp"

namespace xdist
{
/// xeus-zmq's shell loop, except that it waits inside Python's event loop, so asyncio tasks go on between cells.
class __attribute__((visibility("hidden"))) shell_runner : public xeus::xshell_runner
{
public:
    explicit shell_runner(interpreter& python) : m_python(python) {}

    /// Offers `take` each new message while a cell runs. Messages that `take` declines keep their turn.
    void read_ahead(const std::function<bool(const xeus::xmessage&)>& take);
    std::deque<xeus::xmessage> take_read_ahead() { return std::exchange(m_read_ahead, {}); }

private:
    void run_impl() override;

    interpreter& m_python;
    std::deque<xeus::xmessage> m_read_ahead;
};
} // namespace xdist
