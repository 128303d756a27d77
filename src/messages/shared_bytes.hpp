#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace xdist
{
/// Bytes that never change, so that copies and parts of them can share one buffer.
class shared_bytes
{
public:
    shared_bytes() = default;
    explicit shared_bytes(std::string bytes)
    {
        auto kept = std::make_shared<const std::string>(std::move(bytes));
        m_view = *kept;
        m_owner = std::move(kept);
    }
    /// `view` must stay valid for as long as `owner` lives.
    shared_bytes(std::shared_ptr<const void> owner, std::string_view view) : m_owner(std::move(owner)), m_view(view) {}

    std::string_view view() const { return m_view; }
    std::string str() const { return std::string(m_view); }
    std::size_t size() const { return m_view.size(); }
    bool empty() const { return m_view.empty(); }
    shared_bytes part(std::size_t start, std::size_t size) const { return {m_owner, m_view.substr(start, size)}; }

private:
    std::shared_ptr<const void> m_owner;
    std::string_view m_view;
};
} // namespace xdist
