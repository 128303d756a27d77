#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "limits.hpp"
#include "messages/agent_messages.hpp"

namespace xdist
{
/// What a process writes while no cell runs. Past the limit the oldest output is dropped.
class held_output
{
public:
    struct piece
    {
        process_stream stream;
        std::string bytes;
    };

    void add(process_stream stream, std::string_view bytes)
    {
        if (m_pieces.empty() || m_pieces.back().stream != stream || m_pieces.back().bytes.size() > 16 * limits::kib)
        {
            m_pieces.push_back({.stream = stream, .bytes = ""});
        }
        m_pieces.back().bytes += bytes;
        for (m_size += bytes.size(); m_size > limits::output_between_cells; m_pieces.pop_front())
        {
            m_size -= m_pieces.front().bytes.size();
            m_dropped += m_pieces.front().bytes.size();
        }
    }

    const std::deque<piece>& pieces() const { return m_pieces; }
    std::size_t dropped() const { return m_dropped; }

private:
    std::deque<piece> m_pieces;
    std::size_t m_size = 0;
    std::size_t m_dropped = 0;
};
} // namespace xdist
