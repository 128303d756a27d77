#include "view/panel.hpp"

#include <algorithm>
#include <map>

namespace xdist
{
namespace
{
constexpr std::size_t most_live_rows = 8;
constexpr std::size_t most_summary_rows = 200;
constexpr std::size_t most_live_lines = 8;
constexpr std::size_t most_squares = 512;
constexpr const char* output_style = "white-space:pre;overflow:hidden;text-overflow:ellipsis";

bool is_active(const panel_row& row)
{
    return row.state == "running" || row.state == "starting";
}

const char* colour_of(const std::string& state)
{
    if (state == "done")
    {
        return "#2e9e5b";
    }
    if (state == "failed")
    {
        return "#e5484d";
    }
    return state == "running" ? "#3b82f6" : "#8b8d98";
}

std::string headline(const panel& state)
{
    std::map<std::string, std::size_t> counts;
    std::uint64_t memory = 0;
    for (const auto& row : state.rows)
    {
        ++counts[row.state];
        memory += is_active(row) ? row.memory : 0;
    }
    strings tallies;
    for (const char* name : {"done", "pruned", "running", "starting", "failed", "stopped", "waiting", "skipped"})
    {
        if (counts[name] > 0)
        {
            tallies.push_back(fmt::format("{} {}", counts[name], name));
        }
    }
    auto text = fmt::format("{}: {} · {}", counted(state.rows.size(), state.noun), join(tallies, ", "),
                            format_seconds(state.seconds));
    return memory > 0 ? fmt::format("{} · {}", text, format_bytes(memory)) : text;
}

strings cells_of(const panel& state, const panel_row& row, bool live)
{
    strings cells{fmt::format("{} {}", state.noun, row.index), row.state, row.device,
                  row.seconds > 0 ? format_seconds(row.seconds) : ""};
    if (live)
    {
        cells.push_back(row.memory > 0 ? format_bytes(row.memory) : "");
        if (row.gpu_memory > 0)
        {
            cells.back() += ", GPU " + format_bytes(row.gpu_memory);
        }
    }
    cells.push_back(row.note);
    return cells;
}

class panel_text
{
public:
    /// An empty text adds nothing.
    void add_line(const std::string& text, const char* style)
    {
        if (text.empty())
        {
            return;
        }
        m_plain.push_back(text);
        m_html += fmt::format(R"(<div style="{}">{}</div>)", style, escape_html(text));
    }

    /// What a running cell's panel and its summary both have below their rows.
    void add_findings(const panel& state)
    {
        add_line(state.straggler, "color:#e8830c");
        for (const auto* part : {&state.charts, &state.evaluations, &state.panes})
        {
            m_plain.insert(m_plain.end(), part->plain.begin(), part->plain.end());
            m_html += part->html;
        }
        add_lines(state.last_lines, output_style);
    }

    void add_lines(const strings& lines, const char* style)
    {
        for (const auto& line : lines)
        {
            add_line(line, style);
        }
    }

    void add_table(const panel& state, const std::vector<panel_row>& rows, bool live)
    {
        m_html += "<div style=\"display:grid;grid-template-columns:repeat(" + std::string(live ? "5" : "4") +
                  ",max-content) auto;column-gap:1.5em;margin:2px 0\">";
        for (const auto& row : rows)
        {
            const auto cells = cells_of(state, row, live);
            m_plain.emplace_back(trim(join(cells, "  ")));
            for (std::size_t column = 0; column < cells.size(); ++column)
            {
                const auto* const own_colour = column == 0 ? row.colour : nullptr;
                const auto* const colour = column == 1 ? colour_of(row.state) : own_colour;
                const auto* const plain = row.stands_out ? R"(<span style="font-weight:700">)" : "<span>";
                m_html += colour != nullptr ? fmt::format(R"(<span style="color:{}">)", colour) : plain;
                m_html += escape_html(cells[column]) + "</span>";
            }
        }
        m_html += "</div>";
    }

    void add_squares(const panel& state)
    {
        m_html += "<div style=\"display:flex;flex-wrap:wrap;gap:2px;margin:4px 0;max-width:448px\">";
        for (const auto& row : state.rows)
        {
            m_html += fmt::format(R"(<span title="{}" style="width:12px;height:12px;background:{}"></span>)",
                                  escape_html(join(cells_of(state, row, true), "  ")), colour_of(row.state));
        }
        m_html += "</div>";
    }

    cell_output output() const
    {
        const auto html =
            "<div style=\"font:var(--jp-code-font-size,13px)/1.45 var(--jp-code-font-family,monospace);border-left:3px "
            "solid #8b8d9866;padding-left:5px;margin:4px 0\">" +
            m_html + "</div>";
        return {.what = cell_output::kind::live, .text = join(m_plain, "\n"), .detail = m_plain.empty() ? "" : html};
    }

private:
    strings m_plain;
    std::string m_html;
};

/// At most `most` rows in their order, taking those that `matters` picks first.
std::vector<panel_row> select_rows(std::vector<panel_row> rows, std::size_t most, bool (*matters)(const panel_row&))
{
    std::ranges::stable_partition(rows, matters);
    rows.resize(std::min(rows.size(), most));
    std::ranges::sort(rows, {}, &panel_row::index);
    return rows;
}
} // namespace

cell_output render_live(const panel& state)
{
    panel_text result;
    result.add_line(state.title, "font-weight:600");
    if (!state.waiting.empty())
    {
        result.add_line(fmt::format("{} · {}", state.waiting, format_seconds(state.seconds)), "font-weight:600");
    }
    else if (!state.rows.empty())
    {
        result.add_line(headline(state), "font-weight:600");
        if (state.rows.size() > most_live_rows && state.rows.size() <= most_squares)
        {
            result.add_squares(state);
        }
        result.add_table(state, select_rows(state.rows, most_live_rows, is_active), true);
    }
    result.add_findings(state);
    for (std::size_t line = 0; line < std::min(state.live_lines.size(), most_live_lines); ++line)
    {
        result.add_line(state.live_lines[line], output_style);
    }
    if (state.live_lines.size() > most_live_lines)
    {
        result.add_line(fmt::format("… and {} more; show= picks ranks", state.live_lines.size() - most_live_lines),
                        "opacity:.7");
    }
    result.add_line(state.footer, "opacity:.7");
    return result.output();
}

cell_output render_summary(const panel& state, bool with_rows)
{
    panel_text result;
    result.add_line(state.title, "font-weight:600");
    if (!state.rows.empty())
    {
        result.add_line(headline(state), "opacity:.7");
    }
    if (with_rows)
    {
        result.add_table(state,
                         select_rows(state.rows, most_summary_rows,
                                     [](const panel_row& row) { return row.state == "failed" || row.stands_out; }),
                         false);
        if (state.rows.size() > most_summary_rows)
        {
            result.add_line(fmt::format("… and {} more in last_run().ranks", state.rows.size() - most_summary_rows),
                            "opacity:.7");
        }
    }
    result.add_findings(state);
    result.add_line(state.footer, "opacity:.7");
    return result.output();
}
} // namespace xdist
