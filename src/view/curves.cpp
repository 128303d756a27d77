#include "view/curves.hpp"

#include "text/doubles.hpp"
#include "text/strings.hpp"
#include <algorithm>
#include <cmath>
#include <utility>

namespace xdist
{
void curve::bucket::add(const bucket& other)
{
    least = count == 0 ? other.least : std::min(least, other.least);
    most = count == 0 ? other.most : std::max(most, other.most);
    // A running mean is kept, since a sum could overflow where a run diverges.
    const double share = static_cast<double>(other.count) / static_cast<double>(count + other.count);
    mean = count == 0 ? other.mean : (mean * (1 - share)) + (other.mean * share);
    count += other.count;
    step_sum += other.step_sum;
}

void curve::add(double step, double value)
{
    m_buckets[std::floor(step / m_width)].add(
        {.step_sum = step, .mean = value, .least = value, .most = value, .count = 1});
    while (m_buckets.size() > m_most_buckets)
    {
        m_width *= 2;
        for (const auto& [index, narrow] : std::exchange(m_buckets, {}))
        {
            m_buckets[std::floor(index / 2)].add(narrow);
        }
    }
}

std::string_view metric::evaluated_name() const
{
    for (const std::string_view prefix : {"eval_", "eval/", "val_", "val/", "valid_", "validation_"})
    {
        if (name.starts_with(prefix))
        {
            return std::string_view(name).substr(prefix.size());
        }
    }
    return {};
}

const metric* curves::trained_twin_of(const metric& evaluated) const
{
    const auto measured = evaluated.evaluated_name();
    for (const char* prefix : {"", "train_", "train/"})
    {
        const auto found = std::ranges::find(m_metrics, fmt::format("{}{}", prefix, measured), &metric::name);
        if (!measured.empty() && found != m_metrics.end())
        {
            return &*found;
        }
    }
    return nullptr;
}

metric::point metric::latest() const
{
    double furthest = -std::numeric_limits<double>::infinity();
    for (const auto& [task, last] : last_of_task)
    {
        furthest = std::max(furthest, last.step);
    }
    curve::bucket there;
    for (const auto& [task, last] : last_of_task)
    {
        if (last.step == furthest)
        {
            there.add({.mean = last.value, .count = 1});
        }
    }
    return {.step = furthest, .value = there.mean};
}

void curves::take(const event::metrics& reported)
{
    constexpr std::size_t before_values = 2;
    const auto numbers = doubles_in(reported.rows.view());
    const auto width = before_values + reported.names.size();
    for (std::size_t column = 0; column < reported.names.size(); ++column)
    {
        auto* known = metric_named(reported.names[column]);
        for (std::size_t row = 0; known != nullptr && row + width <= numbers.size(); row += width)
        {
            add(*known, reported.task, numbers[row + 1], numbers[row + before_values + column]);
        }
    }
}

metric* curves::metric_named(const std::string& name)
{
    if (const auto found = std::ranges::find(m_metrics, name, &metric::name); found != m_metrics.end())
    {
        return &*found;
    }
    if (m_metrics.size() == most_metrics)
    {
        m_has_more_metrics = true;
        return nullptr;
    }
    m_metrics.emplace_back().name = name;
    return &m_metrics.back();
}

void curves::add(metric& to, int task, double step, double value)
{
    constexpr double farthest_step = 1e18;
    step = std::isnan(step) ? 0 : std::clamp(step, -farthest_step, farthest_step);
    to.first_step = std::min(to.first_step, step);
    to.last_step = std::max(to.last_step, step);
    to.last_of_task[task] = {.step = step, .value = value};
    if (!std::isfinite(value))
    {
        to.gaps.add(step, 0);
        if (to.gap_count++ == 0 || step < to.first_gap_step)
        {
            to.first_gap_step = step;
            to.first_gap_value = value;
        }
        return;
    }
    const int line = m_is_sweep ? task : 0;
    if (to.lines.size() == most_trials && !to.lines.contains(line))
    {
        m_has_more_trials = true;
        return;
    }
    to.lines.try_emplace(line, m_is_sweep ? 48 : 160).first->second.add(step, value);
}
} // namespace xdist
