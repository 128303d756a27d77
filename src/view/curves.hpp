#pragma once

#include "events/events.hpp"
#include <map>

namespace xdist
{
/// One reported number over its steps, in a bounded number of buckets however many points there are.
class curve
{
public:
    struct bucket
    {
        double step_sum = 0;
        double mean = 0;
        double least = 0;
        double most = 0;
        std::uint64_t count = 0;

        double step() const { return step_sum / static_cast<double>(count); }
        void add(const bucket& other);
    };

    explicit curve(std::size_t most_buckets) : m_most_buckets(most_buckets) {}
    void add(double step, double value);
    const std::map<double, bucket>& buckets() const { return m_buckets; }

private:
    std::size_t m_most_buckets;
    double m_width = 1.0 / 1024;
    std::map<double, bucket> m_buckets;
};

struct metric
{
    struct point
    {
        double step = 0;
        double value = 0;
        /// How often the steps had started over, as they do for each of several trainings in one cell.
        int pass = 0;

        std::pair<int, double> place() const { return {pass, step}; }
    };

    std::string name;
    /// One line for each trial that is drawn, or else one line for each of the latest passes, with all the ranks.
    std::map<int, curve> lines;
    double first_step = std::numeric_limits<double>::infinity();
    double last_step = -std::numeric_limits<double>::infinity();
    /// The steps at which the metric was NaN or infinite, how often that was, and the first such value.
    curve gaps{32};
    std::uint64_t gap_count = 0;
    double first_gap_step = 0;
    double first_gap_value = 0;
    /// Each task's last report.
    std::map<int, point> last_of_task;
    /// The latest points of an evaluation's metric by their places, each with its ranks and with no neighbour.
    std::map<std::pair<int, double>, curve::bucket> evaluations;

    /// The name without a prefix such as `eval_`, if the metric is an evaluation's. Otherwise empty.
    std::string_view evaluated_name() const;
    /// The furthest step of any task, and the mean value of the tasks at that step.
    point latest() const;
};

/// What a cell has reported, as far as its charts need it.
class curves
{
public:
    static constexpr std::size_t most_metrics = 96;
    static constexpr std::size_t most_trials = 24;
    static constexpr std::size_t most_passes = 8;
    static constexpr std::size_t most_evaluations = 10;

    explicit curves(bool is_sweep) : m_is_sweep(is_sweep) {}
    void take(const event::metrics& reported);

    bool is_sweep() const { return m_is_sweep; }
    const std::vector<metric>& metrics() const { return m_metrics; }
    /// The training metric that an evaluation's metric measures again, or null.
    const metric* trained_twin_of(const metric& evaluated) const;
    bool has_more_metrics() const { return m_has_more_metrics; }
    bool has_more_trials() const { return m_has_more_trials; }

private:
    metric* metric_named(const std::string& name);
    void add(metric& to, int task, double step, double value);

    bool m_is_sweep;
    std::vector<metric> m_metrics;
    bool m_has_more_metrics = false;
    bool m_has_more_trials = false;
};
} // namespace xdist
