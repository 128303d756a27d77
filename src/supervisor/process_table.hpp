#pragma once

#include <map>

#include "failure/report.hpp"
#include "messages/rank_messages.hpp"
#include "supervisor/held_output.hpp"
#include "supervisor/nodes/node_table.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
/// A job's processes, by id, and the messages that start, signal and talk to them. The table knows nothing of cells.
class process_table
{
public:
    struct process
    {
        int slot = 0;
        pid_t pid = 0;
        std::uint64_t memory = 0;
        std::optional<failure> ending;
        /// What the process wrote while it had no task.
        held_output held;
    };

    process_table(const node_table& nodes, outbox& outgoing, rank_program program, std::string run_id,
                  bool outlives_kernel);

    /// Starts a process, which then waits in the slot for a cell.
    int start_in(int slot);
    /// The slot's process, alive or not, which stays in the slot. The first call starts the process.
    int resident_of(int slot);
    /// The process that was last started in the slot.
    int working_in(int slot) const { return m_by_slot.at(slot); }
    /// Drops a process whose end has been dealt with.
    void forget(int id) { m_processes.erase(id); }

    void begin_cell(const std::vector<int>& ids, int data, double grace, const to_rank::run_cell& order);
    void tell(const std::vector<int>& ids, const to_rank::message& order);
    void tell_all(const to_rank::message& order);
    void send_signal(const std::vector<int>& ids, int number);

    /// Throws `protocol_error` for an unknown id, which only a confused agent can give.
    process& at(int id);
    const std::map<int, process>& all() const { return m_processes; }
    const rank_program& program() const { return m_program; }

private:
    std::map<int, std::vector<int>> by_node(const std::vector<int>& ids) const;

    const node_table& m_nodes;
    outbox& m_outbox;
    rank_program m_program;
    std::string m_run_id;
    bool m_outlives_kernel;
    std::map<int, process> m_processes;
    int m_next_id = 0;
    std::map<int, int> m_by_slot;
};
} // namespace xdist
