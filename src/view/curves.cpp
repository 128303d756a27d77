#include "view/curves.hpp"

#include "text/doubles.hpp"
#include "text/strings.hpp"
#include <algorithm>
#include <cmath>
#include <utility>

namespace xdist
{
namespace
{
void keep_last(auto& entries, std::size_t most)
{
    if (entries.size() > most)
    {
        entries.erase(entries.begin());
    }
}
} // namespace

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
    point furthest{.step = -std::numeric_limits<double>::infinity()};
    for (const auto& [task, last] : last_of_task)
    {
        furthest = std::ranges::max(furthest, last, {}, &point::place);
    }
    curve::bucket there;
    for (const auto& [task, last] : last_of_task)
    {
        if (last.place() == furthest.place())
        {
            there.add({.mean = last.value, .count = 1});
        }
    }
    furthest.value = there.mean;
    return furthest;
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
    const bool is_evaluation = !m_is_sweep && !to.evaluated_name().empty();
    const auto [entry, is_first] = to.last_of_task.try_emplace(task);
    auto& last = entry->second;
    // A training step may report in parts, but two evaluations at one step are of different data or models.
    const bool starts_over = !is_first && (step < last.step || (step == last.step && is_evaluation));
    last = {.step = step, .value = value, .pass = last.pass + static_cast<int>(starts_over)};
    if (is_evaluation)
    {
        to.evaluations[last.place()].add({.mean = value, .count = 1});
        keep_last(to.evaluations, most_evaluations);
    }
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
    const int line = m_is_sweep ? task : last.pass;
    if (to.lines.size() == most_trials && !to.lines.contains(line))
    {
        m_has_more_trials = true;
        return;
    }
    to.lines.try_emplace(line, m_is_sweep ? 48 : 160).first->second.add(step, value);
    keep_last(to.lines, m_is_sweep ? most_trials : most_passes);
}
} // namespace xdist
