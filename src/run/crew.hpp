#pragma once

#include "run/request.hpp"

namespace xdist
{
/// What a running cell may do to processes. Every call returns at once; answers come as calls on `run`.
class crew
{
public:
    crew() = default;
    crew(const crew&) = delete;
    crew& operator=(const crew&) = delete;
    virtual ~crew() = default;

    /// The process for a rank, or a fresh one for a sweep's slot. `more` says that the slot will be asked again.
    virtual int process_for(int slot, bool more) = 0;
    /// Hands the cell to these processes, with `extra` added to its order.
    virtual void begin(const std::vector<int>& processes, const cell_request& request, const json& extra) = 0;
    virtual void tell(const std::vector<int>& processes, const json& order) = 0;
    virtual void signal(const std::vector<int>& processes, int number) = 0;
    /// Maps results that a process holds at `path`.
    virtual void fetch(int process, const std::string& path) = 0;
    virtual void sample() = 0;
    /// Ends every process and the agents, then calls `run::on_disbanded`.
    virtual void disband() = 0;
};
} // namespace xdist
