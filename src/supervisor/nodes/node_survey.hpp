#pragma once

#include "supervisor/nodes/data_relay.hpp"
#include "supervisor/request.hpp"

namespace xdist
{
/// Before a cell launches on remote nodes, runs its `node_needs` program on each. If a program asks for files, they are
/// sent, and the programs run again with their path. Negative process ids tell these programs from ranks.
class node_survey
{
public:
    struct result
    {
        /// Empty if the cell can run.
        std::string problem;
        strings notices;
    };

    node_survey(const node_table& nodes, data_relay& relay, outbox& outgoing)
        : m_nodes(nodes), m_relay(relay), m_outbox(outgoing)
    {
    }

    /// Replaces a survey that is under way. Nothing runs if the last survey to pass had the same manifest.
    void begin(const cell_request& request, const rank_program& of_job);
    /// Call after each message, until the result has a value.
    std::optional<result> advance();
    /// Returns whether the message is about one of the survey's programs.
    bool take(int node, const from_agent::message& message);

private:
    struct answer
    {
        strings problems;
        strings notices;
        /// Each part's offset and size.
        std::vector<std::pair<std::uint64_t, std::uint64_t>> wanted;
        XDIST_MESSAGE("answer", problems, notices, wanted)
    };

    void ask_all();
    void drop_files();
    strings by_node(strings answer::* texts) const;

    const node_table& m_nodes;
    data_relay& m_relay;
    outbox& m_outbox;
    node_needs m_needs;
    rank_program m_program;
    /// The id of the programs that run now, and the request of the files that were sent. Either may be 0.
    int m_process = 0;
    int m_files = 0;
    std::map<int, answer> m_answers;
    std::map<int, std::string> m_errors;
    std::string m_last_passed;
    std::set<std::string> m_said;
};
} // namespace xdist
