#pragma once

#include <map>

#include "supervisor/nodes/data_relay.hpp"

namespace xdist
{
/// Gets one cell's data to its ranks, and their results back. On this machine the bytes are mapped, and not copied.
class data_transfer
{
public:
    struct arrival
    {
        int request = 0;
        int process = 0;
        /// If `data` is null, `problem` says why.
        std::shared_ptr<mapping> data;
        std::string problem;
    };

    data_transfer(const node_table& nodes, data_relay& relay, outbox& outgoing)
        : m_nodes(nodes), m_relay(relay), m_outbox(outgoing)
    {
    }

    /// Makes `data` readable on every node, from when it has arrived until `withdraw`.
    void offer(std::shared_ptr<memory_file> data);
    bool has_arrived() const { return m_sent_as == 0 || m_relay.has_arrived(m_sent_as); }
    void withdraw();
    /// Empty for remote nodes, whose agents give the path of their own copy.
    std::string path_for_ranks() const;
    /// The request under which remote agents keep their copy, or 0.
    int sent_as() const { return m_sent_as; }

    /// Asks for what the process holds at `path`. Returns the number of the request.
    int fetch(int process, int slot, const std::string& path);
    void take(const data_chunk& chunk);
    void take(const from_agent::fetch_failed& failure);
    std::vector<arrival> take_arrivals() { return std::exchange(m_arrivals, {}); }

private:
    struct open_fetch
    {
        int process = 0;
        chunk_receiver receiver;
    };

    void map(int request, const std::string& path);
    void complete(int request, std::shared_ptr<mapping> data, const std::string& problem);

    const node_table& m_nodes;
    data_relay& m_relay;
    outbox& m_outbox;
    std::shared_ptr<memory_file> m_offered;
    int m_sent_as = 0;
    std::map<int, open_fetch> m_fetches;
    std::vector<arrival> m_arrivals;
};
} // namespace xdist
