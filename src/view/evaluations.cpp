#include "view/evaluations.hpp"

#include <ranges>
#include <set>

namespace xdist
{
namespace
{
constexpr std::size_t most_evaluations = 10;
constexpr std::size_t most_columns = 6;

/// The metric's mean at `step`, or for a training metric its last one up to `step`.
std::string value_at(const metric& column, double step)
{
    std::string text;
    for (const auto& [index, bucket] : column.lines.at(0).buckets())
    {
        if (bucket.step() == step || (bucket.step() < step && column.evaluated_name().empty()))
        {
            text = number_text(bucket.mean);
        }
    }
    return text;
}

std::vector<const metric*> columns_of(const curves& reported)
{
    std::vector<const metric*> columns;
    for (const auto& one : reported.metrics())
    {
        if (one.evaluated_name().empty() || !one.lines.contains(0) || columns.size() >= most_columns)
        {
            continue;
        }
        const auto* trained = one.evaluated_name() == "loss" ? reported.trained_twin_of(one) : nullptr;
        if (trained != nullptr && trained->lines.contains(0))
        {
            columns.push_back(trained);
        }
        columns.push_back(&one);
    }
    return columns;
}
} // namespace

drawing draw_evaluations(const curves& reported)
{
    const auto columns = reported.is_sweep() ? std::vector<const metric*>() : columns_of(reported);
    std::set<double> steps;
    std::vector<strings> rows{{"step"}};
    for (const auto* column : columns)
    {
        rows.front().push_back(shown_name(*column));
        for (const auto& [index, bucket] : column->lines.at(0).buckets())
        {
            if (!column->evaluated_name().empty())
            {
                steps.insert(bucket.step());
            }
        }
    }
    for (const double step : steps | std::views::drop(steps.size() - std::min(steps.size(), most_evaluations)))
    {
        auto& row = rows.emplace_back(strings{number_text(step, 12)});
        for (const auto* column : columns)
        {
            row.push_back(value_at(*column, step));
        }
    }
    drawing table;
    if (steps.empty())
    {
        return table;
    }
    table.html = fmt::format(R"(<div style="display:grid;grid-template-columns:repeat({},max-content);)"
                             R"(column-gap:2em;text-align:right;margin:6px 0">)",
                             columns.size() + 1);
    for (const auto& row : rows)
    {
        auto& line = table.plain.emplace_back();
        for (std::size_t column = 0; column < row.size(); ++column)
        {
            line += fmt::format("{:>{}}", row[column], std::max<std::size_t>(rows.front()[column].size(), 8) + 2);
            table.html += fmt::format("<{0}>{1}</{0}>", &row == &rows.front() ? "b" : "span", escape_html(row[column]));
        }
    }
    table.html += "</div>";
    return table;
}
} // namespace xdist
