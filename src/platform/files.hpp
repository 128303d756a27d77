#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace xdist
{
namespace fs = std::filesystem;

/// Empty if the file cannot be read.
std::string read_file(const fs::path& path);
/// `write_file` and `append_file` create the file for its owner alone.
void write_file(const fs::path& path, std::string_view bytes);
void append_file(const fs::path& path, std::string_view bytes);
/// After a crash the file is whole and on the disk, or is not there.
void write_atomically(const fs::path& path, std::string_view bytes);
/// Empty if the folder cannot be read.
std::vector<fs::directory_entry> files_in(const fs::path& folder);
/// A new folder under `parent` that only its owner can enter.
fs::path make_private_folder(const fs::path& parent);
void remove_folder(const fs::path& folder) noexcept;
fs::path own_executable();

/// Owns a folder, which the destructor removes.
class owned_folder
{
public:
    explicit owned_folder(fs::path path) : m_path(std::move(path)) {}
    owned_folder(const owned_folder&) = delete;
    owned_folder& operator=(const owned_folder&) = delete;
    ~owned_folder() { remove_folder(m_path); }

private:
    fs::path m_path;
};
} // namespace xdist
