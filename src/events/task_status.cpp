#include "events/task_status.hpp"

#include <array>

namespace xdist
{
const char* task_status::state_name() const
{
    constexpr std::array names{"waiting", "starting", "running", "done", "failed", "stopped"};
    return !selected && state != phase::failed ? "skipped" : names.at(static_cast<std::size_t>(state));
}

double task_status::seconds(time_point now) const
{
    return state == phase::waiting ? 0 : seconds_between(started_at, std::min(now, ended_at));
}
} // namespace xdist
