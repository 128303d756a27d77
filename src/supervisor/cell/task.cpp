#include "supervisor/cell/task.hpp"

namespace xdist
{
void task::end(phase how, time_point now)
{
    if (is_active())
    {
        state = how;
        ended_at = now;
    }
}

rank_outcome task::outcome() const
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
} // namespace xdist
