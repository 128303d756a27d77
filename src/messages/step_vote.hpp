#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "messages/rank_messages.hpp"
#include "platform/time.hpp"

namespace xdist
{
/// A rank reports each part of a save, so a rank that says nothing for this long is stuck.
inline constexpr auto silence_while_saving = 60s;

/// Chooses a step that no rank has passed, from the ranks' answers to `count_steps`. It costs them no collective.
class step_vote
{
public:
    explicit step_vote(const std::vector<int>& processes) : m_silent(processes.begin(), processes.end()) {}

    void take(int process, const from_rank::steps_made& answer)
    {
        if (m_silent.erase(process) > 0)
        {
            m_answers.push_back(answer);
        }
    }
    void leave_out(int process) { m_silent.erase(process); }

    bool is_complete() const { return m_silent.empty(); }
    bool are_all_stepping() const
    {
        return is_complete() && !m_answers.empty() &&
               std::ranges::min(m_answers, {}, &answer::patience_ms).patience_ms > 0;
    }
    clock::duration patience() const
    {
        return std::chrono::milliseconds(
            m_answers.empty() ? 0 : std::ranges::max(m_answers, {}, &answer::patience_ms).patience_ms);
    }
    /// Ranks that are far apart do not train in step, and get 0, which means each one's next step.
    std::int64_t step() const
    {
        constexpr std::int64_t widest_spread = 8;
        if (m_answers.empty())
        {
            return 0;
        }
        const auto [last, first] = std::ranges::minmax(m_answers, {}, &answer::steps);
        return first.steps - last.steps > widest_spread ? 0 : first.steps + 1;
    }

private:
    using answer = from_rank::steps_made;

    std::set<int> m_silent;
    std::vector<answer> m_answers;
};
} // namespace xdist
