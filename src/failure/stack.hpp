#pragma once

#include <map>
#include <vector>

#include "text/strings.hpp"

namespace xdist
{
struct cell_source
{
    std::string label;
    std::string text;
};
/// The notebook's code that a rank runs, by the last part of each file name.
using cell_sources = std::map<std::string, cell_source>;

struct frame
{
    std::string file;
    int line = 0;
    std::string function;
};
/// Innermost frame first.
using stack = std::vector<frame>;

/// The last stack in what Python's faulthandler wrote, without the launcher's frames.
stack parse_stack(std::string_view dump);
/// "line 12, in `all_reduce`": the user's innermost line, and what it had called.
std::string describe_place(const stack& frames, const cell_sources& sources);
/// The user's frames with their source, outermost first, as lines that each end in a newline.
std::string describe_frames(const stack& frames, const cell_sources& sources);
} // namespace xdist
