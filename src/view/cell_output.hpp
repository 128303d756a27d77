#pragma once

#include <cstdint>
#include <string>

namespace xdist
{
/// Something for the front end to show or ask. A kernel needs nothing else from the core while a cell runs.
struct cell_output
{
    enum class kind : std::uint8_t
    {
        out,     ///< `text` is whole labelled lines.
        err,     ///< Like `out`, with the core's own notices.
        display, ///< `detail` is the rank's bundle as JSON, `text` its label.
        clear,   ///< Remove what `task` has shown, whose label is `text`. For the kernel: remove everything.
        live,    ///< The panel's new state: `text` in plain, `detail` in HTML.
        prompt,  ///< Ask the user for `task`. `detail` is "password" or empty.
        still,   ///< A display of the core's own that is never redrawn, with `text` and `detail` as for the panel.
    };

    kind what;
    std::string text;
    std::string detail;
    int task = -1;
};
} // namespace xdist
