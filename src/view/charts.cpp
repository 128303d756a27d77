#include "view/charts.hpp"

#include "text/utf8.hpp"
#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

namespace xdist
{
namespace
{
// The picture has two units to a pixel, so that whole numbers are exact enough.
constexpr int chart_width = 440;
constexpr int chart_height = 200;
constexpr int chart_margin = 8;
constexpr std::size_t most_charts = 12;
constexpr const char* gap_colour = "#e5484d";

/// A metric, and with it the same measure on evaluation data, if the cell reports that too.
struct chart
{
    const metric* main = nullptr;
    const metric* evaluated = nullptr;

    std::vector<const metric*> all() const
    {
        return evaluated == nullptr ? std::vector{main} : std::vector{main, evaluated};
    }
};

struct axis
{
    double least = std::numeric_limits<double>::infinity();
    double most = -std::numeric_limits<double>::infinity();
    bool is_logarithmic = false;

    /// The value's place on the axis, from 0 to 1. Halving keeps a range between two huge values finite.
    double share_of(double value) const
    {
        const auto scaled = [&](double one) { return is_logarithmic ? std::log(one) : one / 2; };
        const double range = scaled(most) - scaled(least);
        return range > 0 ? std::clamp((scaled(value) - scaled(least)) / range, 0.0, 1.0) : 0.5;
    }
};

struct plot_area
{
    explicit plot_area(const chart& shown)
    {
        for (const auto* one : shown.all())
        {
            include(*one);
        }
        values.is_logarithmic = values.least > 0 && values.most > 1000 * values.least;
    }

    void include(const metric& shown)
    {
        steps.least = std::min(steps.least, shown.first_step);
        steps.most = std::max(steps.most, shown.last_step);
        for (const auto& [line, points] : shown.lines)
        {
            for (const auto& [index, bucket] : points.buckets())
            {
                values.least = std::min(values.least, bucket.least);
                values.most = std::max(values.most, bucket.most);
            }
        }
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
    const auto band = with_band && upper != line
                          ? fmt::format("<path d='M{}{}z' fill='{}' opacity='.25'/>", upper, lower, colour)
                          : "";
    const bool is_dot = points.buckets().size() == 1;
    return fmt::format(
        "{}<path d='M{}{}' fill='none' stroke='{}' stroke-width='{}' stroke-linejoin='round' stroke-linecap='round'/>",
        band, line, is_dot ? line : "", colour, is_dot ? 10 : 3);
}

std::string draw_picture(const chart& shown, const plot_area& area, bool is_sweep)
{
    auto svg = fmt::format("<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {} {}'><rect width='{}' height='{}' "
                           "fill='#8b8d98' opacity='.1'/>",
                           chart_width, chart_height, chart_width, chart_height);
    for (const auto* one : shown.all())
    {
        for (const auto& [line, points] : one->lines)
        {
            const int colour = is_sweep ? line : static_cast<int>(one == shown.evaluated);
            const auto drawn = draw_line(points, area, colour_of_trial(colour), !is_sweep);
            const bool is_earlier_pass = !is_sweep && line != one->lines.rbegin()->first;
            svg += is_earlier_pass ? fmt::format("<g opacity='.35'>{}</g>", drawn) : drawn;
        }
        for (const auto& [index, bucket] : one->gaps.buckets())
        {
            svg += fmt::format("<path d='M{},0v{}' stroke='{}' stroke-width='2' stroke-dasharray='6'/>",
                               area.x(bucket.step()), chart_height, gap_colour);
        }
    }
    std::string address = "data:image/svg+xml,";
    for (const char c : svg + "</svg>")
    {
        address += c == '#' || c == '<' || c == '>' ? fmt::format("%{:x}", static_cast<int>(c)) : std::string(1, c);
    }
    return fmt::format(R"(<img alt="" decoding="sync" width="{}" height="{}" style="display:block;margin:0" src="{}">)",
                       chart_width / 2, chart_height / 2, address);
}

std::string sparkline(const metric& shown, const plot_area& area)
{
    constexpr std::array levels{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    curve coarse(24);
    for (const auto& [pass, points] : shown.lines | std::views::reverse | std::views::take(1))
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
    return fmt::format("{} at step {}{}", number_text(shown.first_gap_value), number_text(shown.first_gap_step, 12),
                       shown.gap_count > 1 ? fmt::format(", and {} more", shown.gap_count - 1) : "");
}

std::string two_ends(const std::string& first, const std::string& last, const char* style)
{
    return fmt::format("<div "
                       "style=\"display:flex;justify-content:space-between;font-size:85%;opacity:.7;{}\"><span>{}</"
                       "span><span>{}</span></div>",
                       style, first, last);
}

void add_chart(const chart& shown, bool is_sweep, const char* noun, drawing& charts)
{
    const plot_area area(shown);
    const bool has_points = area.values.least <= area.values.most;
    const auto most = has_points ? number_text(area.values.most, 3) : "";
    const auto least = has_points ? number_text(area.values.least, 3) : "";
    strings titles;
    std::string gaps_html;
    for (const auto* one : shown.all())
    {
        const auto latest = is_sweep ? "" : number_text(one->latest().value);
        const auto gaps = describe_gaps(*one);
        const auto words = is_sweep ? fmt::format("{} to {} in {}", least, most, counted(one->lines.size(), noun))
                                    : fmt::format("{}  {} at step {}", sparkline(*one, area), latest,
                                                  number_text(one->latest().step, 12));
        charts.plain.push_back(fmt::format("{}  {}{}{}", shown_name(*one), words, gaps.empty() ? "" : "; ", gaps));
        const auto colour = shown.evaluated == nullptr
                                ? ""
                                : fmt::format(R"( style="color:{}")", colour_of_trial(one == shown.evaluated ? 1 : 0));
        titles.push_back(fmt::format("<b{}>{}</b> {}", colour, escape_html(shown_name(*one)), latest));
        gaps_html += gaps.empty() ? "" : fmt::format(R"(<div style="color:{}">{}</div>)", gap_colour, gaps);
    }
    charts.html += fmt::format(
        "<div><div>{}{}</div><div style=\"display:flex;gap:4px\"><div>{}{}</div>{}</div>{}</div>", join(titles, " "),
        area.values.is_logarithmic ? " <span style=\"opacity:.7\">(log scale)</span>" : "",
        draw_picture(shown, area, is_sweep),
        two_ends(number_text(area.steps.least, 12), "step " + number_text(area.steps.most, 12), ""),
        two_ends(most, least, "flex-direction:column;height:100px;width:5.5em;white-space:nowrap"), gaps_html);
}

/// A sort key. Losses and rewards themselves come first, then their parts and spreads, and then the evaluations.
/// A number that never changes comes last.
int importance_of(const chart& shown)
{
    const auto& name = shown.main->name;
    if (name.ends_with("loss") || name.ends_with("reward"))
    {
        return 0;
    }
    if (const auto values = plot_area(shown).values; values.least == values.most && shown.main->gap_count == 0)
    {
        return 4;
    }
    if (contains(name, "loss") || contains(name, "reward"))
    {
        return 1;
    }
    return shown.main->evaluated_name().empty() ? 3 : 2;
}

std::vector<chart> charts_of(const curves& reported)
{
    std::vector<chart> found;
    for (const auto& one : reported.metrics())
    {
        found.push_back({.main = &one, .evaluated = nullptr});
    }
    // In a sweep, the colours tell the trials apart.
    for (const auto& one : reported.metrics())
    {
        const auto twin = std::ranges::find(found, reported.trained_twin_of(one), &chart::main);
        const auto own = std::ranges::find(found, &one, &chart::main);
        if (!reported.is_sweep() && twin != found.end() && twin->evaluated == nullptr && own->evaluated == nullptr)
        {
            twin->evaluated = &one;
            found.erase(own);
        }
    }
    if (found.size() > most_charts)
    {
        std::ranges::stable_sort(found, {}, importance_of);
    }
    return found;
}
} // namespace

std::string number_text(double value, int digits)
{
    return std::isnan(value) ? "NaN" : fmt::format("{:.{}g}", value, digits);
}

std::string shown_name(const metric& shown)
{
    auto name = shorten(shown.name, 60);
    std::ranges::replace(name, '\n', ' ');
    return name;
}

const char* colour_of_trial(int trial)
{
    constexpr std::array colours{"#3b82f6", "#e8830c", "#2e9e5b", "#a763e8",
                                 "#12a5b8", "#d6549c", "#a39324", "#8b8d98"};
    return colours.at(static_cast<std::size_t>(trial) % colours.size());
}

drawing draw_charts(const curves& reported, const char* noun)
{
    drawing charts;
    auto shown = charts_of(reported);
    const bool has_more = shown.size() > most_charts || reported.has_more_metrics();
    shown.resize(std::min(shown.size(), most_charts));
    for (const auto& one : shown)
    {
        add_chart(one, reported.is_sweep(), noun, charts);
    }
    if (!charts.html.empty())
    {
        charts.html = "<div style=\"display:flex;flex-wrap:wrap;gap:6px 8px;margin:6px 0\">" + charts.html + "</div>";
    }
    if (has_more || reported.has_more_trials())
    {
        charts.plain.push_back(fmt::format("{} are drawn; last_run().metrics has all.",
                                           has_more ? fmt::format("Only {} charts", most_charts)
                                                    : fmt::format("The first {} trials", curves::most_trials)));
        charts.html += fmt::format(R"(<div style="opacity:.7">{}</div>)", charts.plain.back());
    }
    return charts;
}
} // namespace xdist
