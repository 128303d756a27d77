#include "view/evaluations.hpp"

#include <ranges>
#include <set>

namespace xdist
{
namespace
{
constexpr std::size_t most_columns = 6;
using pass_and_step = std::pair<int, double>;

/// A training metric's last value up to that step, as its chart has it. Empty where the training is not known.
std::string trained_value_at(const metric& column, pass_and_step place, int last_pass)
{
    const int trainings = column.latest().pass + 1;
    const auto line = column.lines.find(trainings == 1 ? 0 : place.first);
    std::string text;
    if (line != column.lines.end() && (trainings == 1 || trainings == last_pass + 1))
    {
        for (const auto& [index, bucket] : line->second.buckets())
        {
            text = bucket.step() <= place.second ? number_text(bucket.mean) : text;
        }
    }
    return text;
}

std::string value_at(const metric& column, pass_and_step place, int last_pass)
{
    if (column.evaluations.empty())
    {
        return trained_value_at(column, place, last_pass);
    }
    const auto found = column.evaluations.find(place);
    return found == column.evaluations.end() ? "" : number_text(found->second.mean);
}

std::vector<const metric*> columns_of(const curves& reported)
{
    std::vector<const metric*> columns;
    for (const auto& one : reported.metrics())
    {
        if (one.evaluations.empty() || columns.size() >= most_columns)
        {
            continue;
        }
        const auto* trained = one.evaluated_name() == "loss" ? reported.trained_twin_of(one) : nullptr;
        if (trained != nullptr)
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
    const auto columns = columns_of(reported);
    std::set<pass_and_step> places;
    std::vector<strings> rows{{"step"}};
    for (const auto* column : columns)
    {
        rows.front().push_back(shown_name(*column));
        for (const auto& [place, bucket] : column->evaluations)
        {
            places.insert(place);
        }
    }
    for (const auto& place :
         places | std::views::drop(places.size() - std::min(places.size(), curves::most_evaluations)))
    {
        auto& row = rows.emplace_back(strings{number_text(place.second, 12)});
        for (const auto* column : columns)
        {
            row.push_back(value_at(*column, place, places.rbegin()->first));
        }
    }
    drawing table;
    if (places.empty())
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
