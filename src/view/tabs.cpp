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
      m_id(concat("xdist", std::hex, std::random_device()()))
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
        html += concat(R"(<input hidden type="radio" name=")", m_id, "\" id=\"", m_id, '-', place,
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
    auto rules = concat("body:has(#", m_id, "-0) :is(.", m_id, "-pane,.", m_id, "-heading){display:none}");
    std::string labels;
    drawing panes;
    std::size_t place = 0;
    for (const auto& [task, its] : m_tabs)
    {
        const auto button = concat(m_id, '-', place++);
        rules += concat("body:has(#", button, ":checked) div.", button, "{display:block}body:has(#", button,
                        ":checked) label[for=", button, "]{font-weight:600;box-shadow:inset 0 -2px #3b82f6}");
        labels += concat("<label for=\"", button, R"(" style="padding:2px 10px;cursor:pointer">)", m_noun, ' ', task,
                         "</label>");
        panes.html += concat("<div class=\"", button, ' ', m_id, "-pane\">");
        draw_pane(task, its, bytes / m_tabs.size(), panes);
        panes.html += "</div>";
    }
    if (m_has_more)
    {
        panes.plain.push_back(concat("There are tabs for ", most_tabs, "; show= picks others."));
        panes.html += concat("<div style=\"opacity:.7\">", panes.plain.back(), "</div>");
    }
    panes.html =
        concat("<style>", rules,
               "</style><div style=\"display:flex;flex-wrap:wrap;margin:4px 0;border-bottom:1px solid #8b8d9866\">",
               labels, "</div>", panes.html);
    return panes;
}

void tabs::draw_pane(int task, const tab& its, std::size_t bytes, drawing& all) const
{
    auto first = its.lines.end();
    for (std::size_t taken = 0; first != its.lines.begin() && taken < bytes; taken += first->text.size() + 16)
    {
        --first;
    }
    const auto label = concat('[', m_noun, ' ', task, "] ");
    // The reversed column keeps the newest line in sight.
    all.html += concat(
        "<b class=\"", m_id, "-heading\">", m_noun, ' ', task,
        R"(</b><div style="display:flex;flex-direction:column-reverse;max-height:24em;overflow:auto"><div style="white-space:pre-wrap">)");
    if (const auto left_out = its.lines_ever - static_cast<std::uint64_t>(its.lines.end() - first); left_out > 0)
    {
        const auto note = concat("… ", counted(left_out, "earlier line"), " in ", m_log_folder, " …");
        all.plain.push_back(label + note);
        all.html += escape_html(note) + '\n';
    }
    for (; first != its.lines.end(); ++first)
    {
        all.plain.push_back(label + first->text);
        all.html += first->is_error ? concat("<span style=\"color:#e5484d\">", escape_html(first->text), "</span>\n")
                                    : escape_html(first->text) + '\n';
    }
    all.html += "</div></div>";
}
} // namespace xdist
