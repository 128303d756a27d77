// An option line is either refused with a usage error, or survives being printed and read again.
#include <cstdlib>

#include "errors.hpp"
#include "options/command.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size)
{
    using namespace xdist;
    const auto unexpanded = [](const std::string& text, field_use /*use*/) { return text; };
    try
    {
        parse_command({data, size}, unexpanded);
    }
    // NOLINTNEXTLINE(bugprone-empty-catch): a refusal is as good as a command.
    catch (const usage_error&)
    {
    }
    settings first;
    try
    {
        reads_as_options({data, size});
        first = parse_settings({data, size}, unexpanded);
        resolve_options({}, first);
    }
    catch (const usage_error&)
    {
        return 0;
    }
    const auto printed = format_settings(first);
    if (format_settings(parse_settings(printed, unexpanded)) != printed)
    {
        std::abort();
    }
    return 0;
}
