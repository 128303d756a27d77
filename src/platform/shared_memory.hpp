#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "platform/descriptor.hpp"
#include "platform/huge_pages.hpp"

namespace xdist
{
/// An anonymous file in memory, which has no name to clean up and does not count against /dev/shm.
class memory_file
{
public:
    memory_file();
    /// Shares another process's sealed file, which then outlives that process.
    explicit memory_file(const std::string& path);
    void append(std::string_view bytes);
    /// Forbids every later change, so that all readers can share the pages.
    void seal() const;
    /// A path that opens the file from another process of the same user, while this object lives.
    std::string path() const;
    std::uint64_t size() const { return m_size; }

private:
    void append_in_stripes(std::string_view bytes);
    void write_at(std::uint64_t offset, std::string_view bytes) const;

    descriptor m_file;
    std::uint64_t m_size = 0;
    huge_pages m_huge_pages;
};

/// A copy-on-write view of a whole file, which holds no descriptor and outlives the file's owner.
class mapping
{
public:
    explicit mapping(const std::string& path);
    mapping(const mapping&) = delete;
    mapping& operator=(const mapping&) = delete;
    ~mapping();

    char* data() const { return m_data; }
    std::size_t size() const { return m_size; }
    std::string_view view() const { return {m_data, m_size}; }

private:
    char* m_data = nullptr;
    std::size_t m_size = 0;
};

/// A sealed copy. Throws if it does not fit in memory.
std::shared_ptr<memory_file> copy_to_memory(std::string_view bytes);
/// Maps a file that may be deleted later. Unless its disk is local, that is a copy.
std::shared_ptr<mapping> map_stored_file(const std::string& path);
/// Throws if copying `bytes` would leave so little memory that Linux might kill a process.
void require_memory(std::uint64_t bytes);
} // namespace xdist
