#include "messages/raw_message.hpp"

#include <charconv>

#include "errors.hpp"
#include "limits.hpp"

namespace xdist
{
namespace
{
struct first_line
{
    std::vector<std::size_t> frame_sizes;
    std::string_view header;
    /// The size of the whole message.
    std::size_t size = 0;
};

void refuse_if_too_large(std::size_t size)
{
    if (size > limits::message)
    {
        throw protocol_error("a message is over the size limit");
    }
}

first_line read_first_line(std::string_view line)
{
    first_line read{.frame_sizes = {}, .header = line, .size = line.size() + 1};
    while (true)
    {
        refuse_if_too_large(read.size);
        std::size_t size = 0;
        const auto word = read.header.substr(0, read.header.find(' '));
        const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), size);
        if (error != std::errc() || end != word.data() + word.size() || word.size() == read.header.size())
        {
            return read;
        }
        refuse_if_too_large(size);
        read.frame_sizes.push_back(size);
        read.size += size;
        read.header.remove_prefix(word.size() + 1);
    }
}
} // namespace

std::string to_stream(const raw_message& message)
{
    std::string bytes;
    for (const auto& frame : message.frames)
    {
        bytes.append(std::to_string(frame.size())).push_back(' ');
    }
    bytes.append(message.header).push_back('\n');
    for (const auto& frame : message.frames)
    {
        bytes.append(frame.view());
    }
    return bytes;
}

raw_message from_stream(const shared_bytes& bytes)
{
    const auto text = bytes.view().substr(0, bytes.view().find('\n'));
    const auto line = read_first_line(text);
    if (line.size != bytes.size())
    {
        throw protocol_error("a message is not as long as it says");
    }
    raw_message message{.header = std::string(line.header), .frames = {}};
    auto start = text.size() + 1;
    for (const auto size : line.frame_sizes)
    {
        message.frames.push_back(bytes.part(start, size));
        start += size;
    }
    return message;
}

std::vector<shared_bytes> message_splitter::feed(std::string_view bytes)
{
    m_pending += bytes;
    std::vector<shared_bytes> messages;
    std::string_view rest = m_pending;
    while (true)
    {
        m_searched = std::min(rest.find('\n', m_searched), rest.size());
        refuse_if_too_large(m_searched);
        const auto size = m_searched < rest.size() ? read_first_line(rest.substr(0, m_searched)).size : rest.size() + 1;
        if (size > rest.size())
        {
            break;
        }
        messages.emplace_back(std::string(rest.substr(0, size)));
        rest.remove_prefix(size);
        m_searched = 0;
    }
    m_pending.erase(0, m_pending.size() - rest.size());
    return messages;
}
} // namespace xdist
