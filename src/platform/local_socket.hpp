// Unix sockets between processes of one user.
#pragma once

#include <span>

#include "platform/descriptor.hpp"

namespace xdist
{
descriptor listen_at(const std::string& path);
/// Accepting and connecting never block. The result is closed if there is no peer, or the peer is another user's.
descriptor accept_own_user(const descriptor& listener);
descriptor connect_to_own_user(const std::string& path);
/// False if the peer is gone, or has taken nothing for `patience`.
bool send_all(const descriptor& socket, std::string_view bytes, clock::duration patience);
/// Sends a zero byte, and with it copies of the descriptors.
bool send_descriptors(const descriptor& socket, std::span<const int> descriptors);
/// Copies between two sockets or pipes until either ends, and then lets the reader of `to` see the end.
void pass_bytes(int from, int to);
} // namespace xdist
