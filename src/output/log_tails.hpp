#pragma once

#include "output/rank_logs.hpp"
#include "text/strings.hpp"

namespace xdist
{
/// `%distributed logs`: where the logs are, and their labelled ends. `words` may name one rank.
std::string log_tails(const rank_logs& logs, const std::string& noun, const strings& words);
} // namespace xdist
