#pragma once

#include <memory>

#include "platform/shared_memory.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// Copies the user's Python files into shared memory, so that a run can import them as they were at its start.
/// A snapshot has, for each file: its path, a NUL, its size in decimal, a NUL and its content.
class module_snapshots
{
public:
    /// `roots` are absolute folders that modules are imported from. Their packages are taken whole. Other folders may
    /// hold millions of data files, so only those nearest a root are searched. Null if there is no Python file.
    std::shared_ptr<memory_file> take(const strings& roots);

private:
    /// The paths, sizes and times of the files in `m_last`. Empty if those stamps cannot be trusted to show an edit.
    std::string m_stamps;
    std::shared_ptr<memory_file> m_last;
};
} // namespace xdist
