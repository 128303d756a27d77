#include "agent/guard.hpp"

#include "agent/written_files.hpp"
#include "platform/process.hpp"

namespace xdist
{
namespace
{
constexpr auto longest_rescue = 15min;
} // namespace

guard::guard(pid_t parent, fs::path folder, bool guards_agent)
    : m_parent(parent), m_folder(std::move(folder)), m_guards_agent(guards_agent)
{
    adopt_orphans();
}

int guard::watch(pid_t child)
{
    std::optional<exit_status> status;
    while (!status && clock::now() < m_give_up_at)
    {
        take_signals(child);
        while (const auto ended = reap_any())
        {
            if (ended->pid == child)
            {
                status = ended;
            }
        }
        if (m_parent.lost() && !std::exchange(m_has_lost_parent, true))
        {
            // Agents see their lost connection and let their ranks save, unless their launcher kills them first.
            const clock::duration patience = m_are_agents_present ? longest_rescue : 0s;
            m_end_child_at =
                std::min(m_end_child_at, clock::now() + (child == 0 || m_guards_agent ? 0s : patience + 1s));
        }
        if (!status && clock::now() >= m_end_child_at)
        {
            end_child(child);
        }
        if (!status)
        {
            wait_readable(m_signals.get(), std::min(m_end_child_at, m_give_up_at));
        }
    }
    kill_descendants();
    remove_job_folder(m_folder);
    if (!status)
    {
        return 0;
    }
    return status->signal != 0 ? 128 + status->signal : status->code;
}

void guard::take_signals(pid_t child)
{
    for (const int number : m_signals.take())
    {
        m_are_agents_present = m_are_agents_present || number == agents_present_signal;
        if ((number == SIGUSR1 || number == SIGUSR2) && m_guards_agent)
        {
            ::kill(child, number);
        }
        if (number == SIGTERM || number == SIGINT || number == SIGHUP)
        {
            m_was_asked = m_was_asked || number != SIGHUP;
            m_end_child_at = clock::now();
        }
    }
}

void guard::end_child(pid_t child)
{
    m_end_child_at = never;
    // SIGTERM comes first, because a scheduler's command has to live long enough to cancel its job.
    if (child != 0)
    {
        ::kill(child, m_guards_agent && !m_was_asked ? SIGHUP : SIGTERM);
        ::kill(child, SIGCONT);
    }
    // An agent limits its ranks' time itself.
    const clock::duration patience = m_guards_agent ? clock::duration(24h) : 3s;
    m_give_up_at = std::min(m_give_up_at, clock::now() + (child == 0 ? 0s : patience));
}
} // namespace xdist
