#include "agent/guard.hpp"

#include <algorithm>

#include "platform/process.hpp"

namespace xdist
{
guard::guard(pid_t parent, fs::path folder) : m_parent(parent), m_folder(std::move(folder))
{
    adopt_orphans();
}

int guard::watch(pid_t child)
{
    std::optional<exit_status> status;
    auto patient_until = never;
    auto give_up = never;
    while (!status && clock::now() < give_up)
    {
        const bool asked = std::ranges::any_of(m_signals.take(),
                                               [](int number) { return number != SIGCHLD && number != parent_signal; });
        while (const auto ended = reap_any())
        {
            if (ended->pid == child)
            {
                status = ended;
            }
        }
        if (status)
        {
            break;
        }
        if (give_up == never && (asked || m_parent.lost()))
        {
            if (child == 0)
            {
                break;
            }
            // Agents see their lost connection and clean up by themselves, unless their launcher kills them first.
            patient_until = std::min(patient_until, clock::now() + (asked ? 0s : 1s));
            if (clock::now() < patient_until)
            {
                wait_readable(m_signals.get(), patient_until);
                continue;
            }
            // SIGTERM comes first, because a scheduler's command has to live long enough to cancel its job.
            ::kill(child, SIGTERM);
            ::kill(child, SIGCONT);
            give_up = clock::now() + 3s;
        }
        wait_readable(m_signals.get(), give_up);
    }
    kill_descendants();
    remove_folder(m_folder);
    if (!status)
    {
        return 0;
    }
    return status->signal != 0 ? 128 + status->signal : status->code;
}
} // namespace xdist
