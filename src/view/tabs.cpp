#include "view/tabs.hpp"

#include "limits.hpp"
#include "output/line_assembler.hpp"
#include "text/utf8.hpp"
#include <random>

namespace xdist
{
namespace
{
constexpr std::size_t most_tabs = 64;
constexpr std::size_t bytes_kept_in_a_tab = 128 * limits::kib;
} // namespace

tabs::tabs(std::string noun, std::string log_folder)
    : m_noun(std::move(noun)), m_log_folder(std::move(log_folder)),
      m_id(fmt::format("xdist{:x}", std::random_device()()))
{
}

void tabs::add(int task, bool is_error, std::string_view text)
{
    if (m_tabs.size() == most_tabs && !m_tabs.contains(task))
    {
        m_has_more = true;
        return;
    }
    auto& its = m_tabs[task];
    its.lines.push_back({.text = without_escapes(shorten(text, 4 * limits::kib), false), .is_error = is_error});
    ++its.lines_ever;
    for (its.bytes += its.lines.back().text.size() + 1; its.bytes > bytes_kept_in_a_tab; its.lines.pop_front())
    {
        its.bytes -= its.lines.front().text.size() + 1;
    }
}

std::string tabs::buttons() const
{
    std::string html;
    for (std::size_t place = 0; place < most_tabs; ++place)
    {
        html += fmt::format(R"(<input hidden type="radio" name="{}" id="{}-{}{})", m_id, m_id, place,
                            place == 0 ? "\" checked>" : "\">");
    }
    return html;
}

drawing tabs::draw(std::size_t bytes) const
{
    if (m_tabs.empty())
    {
        return {};
    }
    // Where styles are removed, as in a notebook that is not trusted, every pane shows under its own heading.
    auto rules = fmt::format("body:has(#{}-0) :is(.{}-pane,.{}-heading){{display:none}}", m_id, m_id, m_id);
    std::string labels;
    drawing panes;
    std::size_t place = 0;
    for (const auto& [task, its] : m_tabs)
    {
        const auto button = fmt::format("{}-{}", m_id, place++);
        rules += fmt::format("body:has(#{}:checked) div.{}{{display:block}}body:has(#{}:checked) "
                             "label[for={}]{{font-weight:600;box-shadow:inset 0 -2px #3b82f6}}",
                             button, button, button, button);
        labels += fmt::format(R"(<label for="{}" style="padding:2px 10px;cursor:pointer">{} {}</label>)", button,
                              m_noun, task);
        panes.html += fmt::format(R"(<div class="{} {}-pane">)", button, m_id);
        draw_pane(task, its, bytes / m_tabs.size(), panes);
        panes.html += "</div>";
    }
    if (m_has_more)
    {
        panes.plain.push_back(fmt::format("There are tabs for {}; show= picks others.", most_tabs));
        panes.html += fmt::format(R"(<div style="opacity:.7">{}</div>)", panes.plain.back());
    }
    panes.html = fmt::format("<style>{}</style><div style=\"display:flex;flex-wrap:wrap;margin:4px 0;border-bottom:1px "
                             "solid #8b8d9866\">{}</div>{}",
                             rules, labels, panes.html);
    return panes;
}

void tabs::draw_pane(int task, const tab& its, std::size_t bytes, drawing& all) const
{
    auto first = its.lines.end();
    for (std::size_t taken = 0; first != its.lines.begin() && taken < bytes; taken += first->text.size() + 16)
    {
        --first;
    }
    const auto label = fmt::format("[{} {}] ", m_noun, task);
    // The reversed column keeps the newest line in sight.
    all.html += fmt::format("<b class=\"{}-heading\">{} {}</b><div "
                            "style=\"display:flex;flex-direction:column-reverse;max-height:24em;overflow:auto\"><div "
                            "style=\"white-space:pre-wrap\">",
                            m_id, m_noun, task);
    if (const auto left_out = its.lines_ever - static_cast<std::uint64_t>(its.lines.end() - first); left_out > 0)
    {
        const auto note = fmt::format("… {} in {} …", counted(left_out, "earlier line"), m_log_folder);
        all.plain.push_back(label + note);
        all.html += escape_html(note) + '\n';
    }
    for (; first != its.lines.end(); ++first)
    {
        all.plain.push_back(label + first->text);
        all.html += first->is_error ? fmt::format("<span style=\"color:#e5484d\">{}</span>\n", escape_html(first->text))
                                    : escape_html(first->text) + '\n';
    }
    all.html += "</div></div>";
}
} // namespace xdist
