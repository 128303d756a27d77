#include "run/member.hpp"

#include <array>

namespace xdist
{
const char* member::state_name() const
{
    constexpr std::array names{"waiting", "starting", "running", "done", "failed", "stopped"};
    return !selected && state != phase::failed ? "skipped" : names.at(static_cast<std::size_t>(state));
}

double member::seconds(time_point now) const
{
    return state == phase::waiting ? 0 : seconds_between(started_at, std::min(now, ended_at));
}

rank_outcome member::outcome() const
{
    auto how = rank_outcome::ending::stopped;
    if (state == phase::failed)
    {
        how = rank_outcome::ending::failed;
    }
    else if (!selected || state == phase::waiting)
    {
        how = rank_outcome::ending::absent;
    }
    else if (state == phase::done)
    {
        how = rank_outcome::ending::finished;
    }
    return {.rank = index, .how = how, .fault = fault, .frames = parse_stack(stack_dump), .last_errors = last_errors};
}

panel_row member::row(time_point now) const
{
    return {.index = index,
            .state = state_name(),
            .device = device,
            .seconds = seconds(now),
            .memory = is_active() ? memory : 0,
            .gpu_memory = is_active() ? gpu_memory : 0,
            .note = ""};
}
} // namespace xdist
