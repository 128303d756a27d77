#include "wire/blob.hpp"

#include "errors.hpp"
#include "limits.hpp"

namespace xdist
{
std::vector<message> blob_chunks(const std::shared_ptr<mapping>& data, int owner)
{
    // Small enough that heartbeats get through between chunks on a slow link.
    constexpr auto chunk_size = limits::mib;
    const auto release = [](void* /*bytes*/, void* keeper) { delete static_cast<std::shared_ptr<mapping>*>(keeper); };
    std::vector<message> chunks;
    for (std::size_t offset = 0; offset < data->size(); offset += chunk_size)
    {
        zmq::message_t body(data->data() + offset, std::min(chunk_size, data->size() - offset), release,
                            new std::shared_ptr<mapping>(data));
        chunks.emplace_back(json{{"type", "chunk"}, {"id", owner}, {"offset", offset}, {"total", data->size()}},
                            std::move(body));
    }
    return chunks;
}

std::shared_ptr<memory_file> blob_receiver::add(const message& chunk)
{
    const auto offset = chunk.header.at("offset").get<std::uint64_t>();
    const auto total = chunk.header.at("total").get<std::uint64_t>();
    if (offset == 0)
    {
        require_memory(total);
        m_file = std::make_shared<memory_file>();
    }
    if (!m_file || offset != m_file->size() || offset + chunk.body.size() > total)
    {
        throw protocol_error("a chunk of data is out of place");
    }
    m_file->append(chunk.body.to_string_view());
    if (m_file->size() < total)
    {
        return nullptr;
    }
    m_file->seal();
    return std::exchange(m_file, nullptr);
}
} // namespace xdist
