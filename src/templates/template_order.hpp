// What a template is asked for. The Python side is `rank/start/orders.py`.
#pragma once

#include <span>

#include "messages/agent_messages.hpp"
#include "platform/descriptor.hpp"
#include "platform/environment.hpp"

namespace xdist
{
/// The variables that differ between the ranks of one template. Each rank gets them after the fork.
bool is_set_after_fork(std::string_view name);

struct template_order
{
    import_plan imports;
    /// A rank's whole environment. Empty in an order that only prepares the template.
    environment variables;
    bool outlives_kernel = false;
};

/// Sends the order, with the descriptors of the rank that it asks for. False if nothing listens at `path`.
bool send_order(const std::string& path, const template_order& order, std::span<const int> descriptors = {});
descriptor listen_for_orders(const std::string& path);
} // namespace xdist
