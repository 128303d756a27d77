#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace xdist
{
/// Turns one stream's bytes, however they are split, into lines of valid UTF-8.
/// Text after a carriage return replaces the line, and text after backspaces replaces that many characters.
class line_assembler
{
public:
    using line_sink = std::function<void(std::string_view)>;

    /// Bytes of a line past `longest` are counted and dropped.
    explicit line_assembler(std::size_t longest) : m_longest(longest) {}

    void feed(std::string_view bytes, const line_sink& on_line);
    /// The end of the stream: an unfinished line becomes a line.
    void finish(const line_sink& on_line);
    /// The start of the unfinished line, without colours.
    std::string unfinished() const;
    bool saw_binary() const { return m_saw_binary; }

private:
    void append(std::string_view text);
    void end_line(const line_sink& on_line);

    std::size_t m_longest;
    std::string m_line;
    std::size_t m_dropped = 0;
    std::size_t m_backspaces = 0;
    bool m_returned = false;
    bool m_saw_binary = false;
};

/// Drops terminal sequences, since a sequence that moves the cursor could overwrite a line's label.
std::string without_escapes(std::string_view text, bool keep_colours);
} // namespace xdist
