// xeus-zmq 4.0.0 greets a new subscriber with null for the parent header and the metadata, where the protocol has empty
// dictionaries. Its publisher thread sends that message without passing any server of ours, but builds it with this
// constructor, and the dynamic linker prefers a program's definition to a library's.
#include <xeus/xmessage.hpp>

namespace
{
nl::json empty_if_null(nl::json part)
{
    return part.is_null() ? nl::json::object() : std::move(part);
}
} // namespace

xeus::xpub_message::xpub_message(const std::string& topic, xmessage_base_data&& data)
    : xpub_message(topic, std::move(data.m_header), empty_if_null(std::move(data.m_parent_header)),
                   empty_if_null(std::move(data.m_metadata)), std::move(data.m_content), std::move(data.m_buffers))
{
}
