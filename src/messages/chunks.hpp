#pragma once

#include <memory>
#include <vector>

#include "messages/agent_messages.hpp"
#include "platform/shared_memory.hpp"

namespace xdist
{
/// Shared memory as messages for another node. The chunks point into the mapping and copy nothing.
std::vector<data_chunk> chunks_of(const std::shared_ptr<mapping>& data, int request);

/// Puts the chunks of one piece of data back together.
class chunk_receiver
{
public:
    /// The sealed file after its last chunk, else null. Throws if the data cannot fit in memory.
    std::shared_ptr<memory_file> add(const data_chunk& chunk);
    /// The offset of the chunk that comes next.
    std::uint64_t received() const { return m_file ? m_file->size() : 0; }

private:
    std::shared_ptr<memory_file> m_file;
};
} // namespace xdist
