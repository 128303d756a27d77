#pragma once

#include <thread>

#include "platform/descriptor.hpp"
#include "platform/files.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// A file that shows other processes, on any machine, that this one is at work. It is touched every second, since on
/// many cluster file systems a lock holds only on its own machine.
class presence
{
public:
    /// The file is made in `folder`, and its name starts with `role`. Throws `std::system_error`.
    presence(const fs::path& folder, std::string_view role);
    presence(const presence&) = delete;
    presence& operator=(const presence&) = delete;
    ~presence();

    const fs::path& path() const { return m_path; }

private:
    fs::path m_path;
    descriptor m_file;
    wakeup m_is_over;
    std::thread m_toucher;
};

/// Whether the file's process still lives. One on another machine counts until it has been silent for `patience`.
bool is_present(const fs::path& file, clock::duration patience);
/// The files in `folder` of that role, also those that dead processes have left.
std::vector<fs::path> files_of_role(const fs::path& folder, std::string_view role);
} // namespace xdist
