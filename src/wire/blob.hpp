#pragma once

#include <memory>
#include <vector>

#include "platform/shared_memory.hpp"
#include "wire/message.hpp"

namespace xdist
{
/// Shared memory as "chunk" messages for another node. They point into the mapping and copy nothing.
/// `owner` tells the receiver whose data it is.
std::vector<message> blob_chunks(const std::shared_ptr<mapping>& data, int owner);

/// Puts the chunks of one blob back together.
class blob_receiver
{
public:
    /// The sealed file after its last chunk, else null. Throws if the blob cannot fit in memory.
    std::shared_ptr<memory_file> add(const message& chunk);

private:
    std::shared_ptr<memory_file> m_file;
};
} // namespace xdist
