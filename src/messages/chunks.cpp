#include "messages/chunks.hpp"

#include "errors.hpp"
#include "limits.hpp"

namespace xdist
{
std::vector<data_chunk> chunks_of(const std::shared_ptr<mapping>& data, int request)
{
    // Small enough that heartbeats get through between chunks on a slow link.
    constexpr auto chunk_size = limits::mib;
    const shared_bytes whole(data, {data->data(), data->size()});
    std::vector<data_chunk> chunks;
    for (std::size_t offset = 0; offset < whole.size(); offset += chunk_size)
    {
        chunks.push_back(
            {.request = request, .offset = offset, .total = whole.size(), .bytes = whole.part(offset, chunk_size)});
    }
    return chunks;
}

std::shared_ptr<memory_file> chunk_receiver::add(const data_chunk& chunk)
{
    if (chunk.offset == 0)
    {
        require_memory(chunk.total);
        m_file = std::make_shared<memory_file>();
    }
    if (!m_file || chunk.offset != m_file->size() || chunk.offset + chunk.bytes.size() > chunk.total)
    {
        throw protocol_error("a chunk of data is out of place");
    }
    m_file->append(chunk.bytes.view());
    if (m_file->size() < chunk.total)
    {
        return nullptr;
    }
    m_file->seal();
    return std::exchange(m_file, nullptr);
}
} // namespace xdist
