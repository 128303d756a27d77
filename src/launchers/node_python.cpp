#include "launchers/node_python.hpp"

#include "platform/signals.hpp"

namespace xdist
{
std::string explain_end_of_agent(const std::string& node, const std::string& python, int code, std::string_view errors)
{
    if (contains(errors, "No module named 'xeus_distributed"))
    {
        return concat("node ", node, contains(errors, "'xeus_distributed.") ? " has an older" : " has no",
                      " xeus-distributed in ", python,
                      "; install the notebook's version there, or name another Python with python=");
    }
    if (code == 126 || code == 127)
    {
        return concat("node ", node, " cannot run ", python, " (", last_line(errors),
                      "); name its Python with python=");
    }
    if (code > 128)
    {
        return concat("node ", node, " was lost: its agent died of ", signal_name(code - 128));
    }
    return concat("node ", node, " was lost: ", trim(errors).empty() ? "its agent ended" : last_line(errors));
}

std::string last_line(std::string_view text)
{
    text = trim(text);
    return std::string(trim(text.substr(text.rfind('\n') + 1)));
}
} // namespace xdist
