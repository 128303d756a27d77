#pragma once

#include <string>
#include <string_view>

namespace xdist
{
/// Valid UTF-8 on which a terminal does not act. Every control character but newline and tab is spelled out, as in
/// `\x1b`. Codes that set a colour are dropped, or with `keep_colours` left as they are.
std::string printable(std::string_view bytes, bool keep_colours = false);
} // namespace xdist
