#include "agent/rescue.hpp"

#include <csignal>

#include "errors.hpp"

namespace xdist
{
namespace
{
// A rank that holds the GIL in native code never answers.
constexpr auto time_to_answer = 3s;
} // namespace

rescue::rescue(std::map<int, rank_process>& processes, const std::set<int>& ranks, bool is_terminated,
               clock::duration grace)
    : m_processes(processes), m_grace(grace), m_vote({ranks.begin(), ranks.end()}), m_vote_ends_at(clock::now() + 1s)
{
    for (const int id : ranks)
    {
        m_processes.at(id).tell(to_rank::encode(to_rank::rescue{.is_terminated = is_terminated}));
        m_deadlines[id] = clock::now() + time_to_answer;
    }
}

void rescue::on_report(int process, const shared_bytes& report)
{
    const auto deadline = m_deadlines.find(process);
    const overloaded note{[&](const from_rank::steps_made& answer)
                          {
                              m_vote.take(process, answer);
                              deadline->second =
                                  clock::now() + std::chrono::milliseconds(answer.patience_ms) + m_grace + 10s;
                          },
                          [&](const from_rank::saving& /*progress*/)
                          { deadline->second = std::max(deadline->second, clock::now() + silence_while_saving); },
                          [](const auto& /*for_the_supervisor*/) {}};
    try
    {
        if (deadline != m_deadlines.end())
        {
            std::visit(note, from_rank::decode(report));
        }
    }
    catch (const protocol_error&)
    {
        return;
    }
}

bool rescue::advance()
{
    const auto now = clock::now();
    std::erase_if(m_deadlines,
                  [&](const auto& entry)
                  {
                      const auto found = m_processes.find(entry.first);
                      const bool is_over = found == m_processes.end() || now >= entry.second;
                      if (is_over)
                      {
                          m_vote.leave_out(entry.first);
                      }
                      if (is_over && found != m_processes.end())
                      {
                          found->second.send_signal(SIGKILL);
                      }
                      return is_over;
                  });
    if (m_vote_ends_at != never && (m_vote.is_complete() || now >= m_vote_ends_at))
    {
        m_vote_ends_at = never;
        const to_rank::land_at order{.step = m_vote.are_all_stepping() ? m_vote.step() : -1, .round = 0};
        for (const auto& [id, deadline] : m_deadlines)
        {
            m_processes.at(id).tell(to_rank::encode(order));
        }
    }
    return !m_deadlines.empty();
}
} // namespace xdist
