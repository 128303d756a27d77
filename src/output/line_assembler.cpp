#include "output/line_assembler.hpp"

#include <algorithm>

#include "text/strings.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
bool is_plain(char c)
{
    return (c >= ' ' && c < '\x7F') || c == '\t';
}

bool is_junk(char c)
{
    return static_cast<unsigned char>(c) < ' ' && c != '\t' && c != '\x1B' && c != '\a' && c != '\f' && c != '\v';
}
} // namespace

std::string without_escapes(std::string_view text, bool keep_colours)
{
    std::string result;
    for (auto start = text.find("\x1B["); start != std::string_view::npos; start = text.find("\x1B["))
    {
        const auto last = std::min(text.find_first_not_of("0123456789;:?", start + 2), text.size() - 1);
        const bool is_command = last > start + 1 && std::isalpha(static_cast<unsigned char>(text[last])) != 0;
        const auto end = is_command ? last + 1 : start + 2;
        result += text.substr(0, keep_colours && is_command && text[last] == 'm' ? end : start);
        text.remove_prefix(end);
    }
    return result.append(text);
}

void line_assembler::feed(std::string_view bytes, const line_sink& on_line)
{
    while (!bytes.empty())
    {
        const auto* stop = std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r' || c == '\b'; });
        const auto length = static_cast<std::size_t>(stop - bytes.begin());
        append(bytes.substr(0, length));
        if (length == bytes.size())
        {
            return;
        }
        if (*stop == '\n')
        {
            end_line(on_line);
        }
        else if (*stop == '\r')
        {
            m_returned = true;
        }
        else
        {
            ++m_backspaces;
        }
        bytes.remove_prefix(length + 1);
    }
}

void line_assembler::append(std::string_view text)
{
    if (text.empty())
    {
        return;
    }
    if (std::exchange(m_returned, false))
    {
        m_line.clear();
        m_dropped = 0;
    }
    for (auto count = std::exchange(m_backspaces, 0); count > 0 && m_dropped == 0 && !m_line.empty(); m_line.pop_back())
    {
        count -= is_continuation(m_line.back()) ? 0 : 1;
    }
    const auto room = std::min(m_longest - m_line.size(), text.size());
    m_line.append(text.substr(0, room));
    m_dropped += text.size() - room;
}

void line_assembler::end_line(const line_sink& on_line)
{
    if (m_dropped > 0)
    {
        const auto cut = unfinished_tail(m_line);
        m_line.resize(m_line.size() - cut);
        m_line += fmt::format(" … [{} more of this line only in the log]", format_bytes(m_dropped + cut));
    }
    if (std::ranges::all_of(m_line, is_plain))
    {
        on_line(m_line);
    }
    else
    {
        std::ranges::replace_if(m_line, is_junk, '\xFF');
        const auto text = valid_utf8(m_line);
        m_saw_binary = m_saw_binary || text.size() != m_line.size();
        on_line(without_escapes(text, true));
    }
    m_line.clear();
    m_dropped = m_backspaces = 0;
    m_returned = false;
}

void line_assembler::finish(const line_sink& on_line)
{
    // A progress bar that erased itself leaves only blanks.
    if (!trim(without_escapes(m_line, false)).empty())
    {
        end_line(on_line);
    }
    *this = line_assembler(m_longest);
}

std::string line_assembler::unfinished() const
{
    auto start = std::string_view(m_line).substr(0, 1024);
    start.remove_suffix(unfinished_tail(start));
    auto text = without_escapes(start, false);
    std::ranges::replace_if(text, is_junk, '\xFF');
    return std::string(trim(shorten(valid_utf8(text), 400)));
}
} // namespace xdist
