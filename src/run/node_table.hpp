#pragma once

#include "plan/launch_plan.hpp"
#include "platform/time.hpp"
#include "wire/message.hpp"

namespace xdist
{
/// The machines of one job, as their agents have described them.
class node_table
{
public:
    struct node
    {
        bool present = false;
        std::string name;
        std::string address;
        inventory devices;
        int cpus = 0;
        time_point heard_at;
    };

    explicit node_table(int count) : m_nodes(static_cast<std::size_t>(count)) {}

    /// `address` is the agent's, as the core sees it.
    void add(int index, const std::string& address, const json& hello);
    void heard_from(int index, time_point now) { m_nodes.at(static_cast<std::size_t>(index)).heard_at = now; }

    int size() const { return static_cast<int>(m_nodes.size()); }
    const node& at(int index) const { return m_nodes.at(static_cast<std::size_t>(index)); }
    bool is_complete() const;
    strings names() const;
    /// Where every node can reach the first.
    const std::string& master_address() const;
    /// The one that has been silent longest, or null while none is present.
    const node* quietest() const;

    /// Every node runs as many ranks as the one with the fewest GPUs can. Throws `usage_error`, naming that one.
    launch_plan common_plan(const cell_options& options) const;

private:
    std::vector<node> m_nodes;
};
} // namespace xdist
