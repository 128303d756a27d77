// Whatever a peer sends, as a header, a chunk or a stack dump, gives at worst an exception that the job catches.
#include <cstdlib>

#include "errors.hpp"
#include "failure/stack.hpp"
#include "wire/blob.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size)
{
    using namespace xdist;
    const std::string_view bytes(data, size);
    const cell_sources sources{{"a", {.label = "cell", .text = "one\ntwo"}}};
    const auto frames = parse_stack(bytes);
    describe_place(frames, sources);
    describe_frames(frames, sources);

    json header;
    try
    {
        header = decode(bytes);
    }
    catch (const protocol_error&)
    {
        return 0;
    }
    if (decode(encode(header)) != header)
    {
        std::abort();
    }
    try
    {
        blob_receiver().add({header, bytes});
    }
    catch (const json::exception&)
    {
        return 0;
    }
    catch (const std::runtime_error&)
    {
        return 0;
    }
    return 0;
}
