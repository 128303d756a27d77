#include "view/charts.hpp"

#include "text/utf8.hpp"
#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

namespace xdist
{
namespace
{
// The picture has two units to a pixel, so that whole numbers are exact enough.
constexpr int chart_width = 480;
constexpr int chart_height = 200;
constexpr int chart_margin = 8;
constexpr const char* gap_colour = "#e5484d";

std::string number_text(double value, int digits = 4)
{
    return std::isnan(value) ? "NaN" : concat(std::setprecision(digits), value);
}

struct axis
{
    double least = std::numeric_limits<double>::infinity();
    double most = -std::numeric_limits<double>::infinity();
    bool is_logarithmic = false;

    /// From 0 to 1. The halves keep a range between two huge values finite.
    double share_of(double value) const
    {
        const auto scaled = [&](double one) { return is_logarithmic ? std::log(one) : one / 2; };
        const double range = scaled(most) - scaled(least);
        return range > 0 ? std::clamp((scaled(value) - scaled(least)) / range, 0.0, 1.0) : 0.5;
    }
};

struct plot_area
{
    explicit plot_area(const metric& shown) : steps{.least = shown.first_step, .most = shown.last_step}
    {
        for (const auto& [line, points] : shown.lines)
        {
            for (const auto& [index, bucket] : points.buckets())
            {
                values.least = std::min(values.least, bucket.least);
                values.most = std::max(values.most, bucket.most);
            }
        }
        values.is_logarithmic = values.least > 0 && values.most > 1000 * values.least;
    }

    long x(double step) const
    {
        return chart_margin + std::lround(steps.share_of(step) * (chart_width - (2 * chart_margin)));
    }
    std::string point(double step, double value) const
    {
        const auto y =
            chart_height - chart_margin - std::lround(values.share_of(value) * (chart_height - (2 * chart_margin)));
        return std::to_string(x(step)) + ',' + std::to_string(y) + ' ';
    }

    axis steps;
    axis values;
};

std::string draw_line(const curve& points, const plot_area& area, const char* colour, bool with_band)
{
    std::string line;
    std::string upper;
    std::string lower;
    for (const auto& [index, bucket] : points.buckets())
    {
        line += area.point(bucket.step(), bucket.mean);
        upper += area.point(bucket.step(), bucket.most);
        lower.insert(0, area.point(bucket.step(), bucket.least));
    }
    const auto band =
        with_band && upper != line ? concat("<path d='M", upper, lower, "z' fill='", colour, "' opacity='.25'/>") : "";
    const bool is_dot = points.buckets().size() == 1;
    return concat(band, "<path d='M", line, is_dot ? line : "", "' fill='none' stroke='", colour, "' stroke-width='",
                  is_dot ? 10 : 3, "' stroke-linejoin='round' stroke-linecap='round'/>");
}

std::string draw_picture(const metric& shown, const plot_area& area, bool is_sweep)
{
    auto svg = concat("<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 ", chart_width, ' ', chart_height,
                      "'><rect width='", chart_width, "' height='", chart_height, "' fill='#8b8d98' opacity='.1'/>");
    for (const auto& [line, points] : shown.lines)
    {
        svg += draw_line(points, area, colour_of_trial(line), !is_sweep);
    }
    for (const auto& [index, bucket] : shown.gaps.buckets())
    {
        svg += concat("<path d='M", area.x(bucket.step()), ",0v", chart_height, "' stroke='", gap_colour,
                      "' stroke-width='2' stroke-dasharray='6'/>");
    }
    std::string address = "data:image/svg+xml,";
    for (const char c : svg + "</svg>")
    {
        address += c == '#' || c == '<' || c == '>' ? concat('%', std::hex, static_cast<int>(c)) : std::string(1, c);
    }
    return concat(R"(<img alt="" decoding="sync" width=")", chart_width / 2, R"(" height=")", chart_height / 2,
                  R"(" style="display:block;margin:0" src=")", address, "\">");
}

std::string sparkline(const metric& shown, const plot_area& area)
{
    constexpr std::array levels{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    curve coarse(24);
    for (const auto& [line, points] : shown.lines)
    {
        for (const auto& [index, bucket] : points.buckets())
        {
            coarse.add(bucket.step(), bucket.mean);
        }
    }
    std::string text;
    for (const auto& [index, bucket] : coarse.buckets())
    {
        text +=
            levels.at(static_cast<std::size_t>(std::lround(area.values.share_of(bucket.mean) * (levels.size() - 1))));
    }
    return text;
}

std::string describe_gaps(const metric& shown)
{
    if (shown.gap_count == 0)
    {
        return "";
    }
    return concat(number_text(shown.first_gap_value), " at step ", number_text(shown.first_gap_step, 12),
                  shown.gap_count > 1 ? concat(", and ", shown.gap_count - 1, " more") : "");
}

std::string two_ends(const std::string& first, const std::string& last, const char* style)
{
    return concat("<div style=\"display:flex;justify-content:space-between;font-size:85%;opacity:.7;", style,
                  "\"><span>", first, "</span><span>", last, "</span></div>");
}

void add_chart(const metric& shown, bool is_sweep, drawing& charts)
{
    const plot_area area(shown);
    auto name = shorten(shown.name, 60);
    std::ranges::replace(name, '\n', ' ');
    const auto most = shown.lines.empty() ? "" : number_text(area.values.most, 3);
    const auto least = shown.lines.empty() ? "" : number_text(area.values.least, 3);
    const auto latest = is_sweep ? "" : number_text(shown.latest().value);
    const auto gaps = describe_gaps(shown);
    const auto words =
        is_sweep ? concat(least, " to ", most, " in ", counted(shown.lines.size(), "trial"))
                 : concat(sparkline(shown, area), "  ", latest, " at step ", number_text(shown.latest().step, 12));
    charts.plain.push_back(concat(name, "  ", words, gaps.empty() ? "" : "; ", gaps));
    charts.html +=
        concat("<div><div><b>", escape_html(name), "</b> ", latest,
               area.values.is_logarithmic ? " <span style=\"opacity:.7\">(log scale)</span>" : "",
               "</div><div style=\"display:flex;gap:4px\"><div>", draw_picture(shown, area, is_sweep),
               two_ends(number_text(shown.first_step, 12), "step " + number_text(shown.last_step, 12), ""), "</div>",
               two_ends(most, least, "flex-direction:column;height:100px;width:5em"), "</div>",
               gaps.empty() ? "" : concat("<div style=\"color:", gap_colour, "\">", gaps, "</div>"), "</div>");
}
} // namespace

const char* colour_of_trial(int trial)
{
    constexpr std::array colours{"#3b82f6", "#e8830c", "#2e9e5b", "#a763e8",
                                 "#12a5b8", "#d6549c", "#a39324", "#8b8d98"};
    return colours.at(static_cast<std::size_t>(trial) % colours.size());
}

drawing draw_charts(const curves& reported)
{
    drawing charts;
    for (const auto& one : reported.metrics())
    {
        add_chart(one, reported.is_sweep(), charts);
    }
    if (!charts.html.empty())
    {
        charts.html = "<div style=\"display:flex;flex-wrap:wrap;gap:6px 8px;margin:6px 0\">" + charts.html + "</div>";
    }
    if (reported.has_more_metrics() || reported.has_more_trials())
    {
        charts.plain.push_back(concat("The first ",
                                      reported.has_more_metrics() ? concat(curves::most_charts, " metrics")
                                                                  : concat(curves::most_trials, " trials"),
                                      " are drawn; last_run().metrics has all."));
        charts.html += concat("<div style=\"opacity:.7\">", charts.plain.back(), "</div>");
    }
    return charts;
}
} // namespace xdist
