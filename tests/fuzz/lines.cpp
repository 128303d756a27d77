// Lines are valid UTF-8, and do not depend on how the bytes were split.
#include <cstdlib>

#include "output/line_assembler.hpp"
#include "text/utf8.hpp"

namespace
{
std::string assemble(std::string_view bytes, std::size_t piece)
{
    std::string text;
    const auto keep = [&](std::string_view line) { text.append(line).push_back('\n'); };
    xdist::line_assembler assembler(64);
    for (std::size_t at = 0; at < bytes.size(); at += piece)
    {
        assembler.feed(bytes.substr(at, piece), keep);
    }
    text += assembler.unfinished();
    assembler.finish(keep);
    return text;
}
} // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size)
{
    const auto whole = assemble({data, size}, size);
    if (whole != xdist::valid_utf8(whole) || whole != assemble({data, size}, 1 + (size % 7)))
    {
        std::abort();
    }
    return 0;
}
