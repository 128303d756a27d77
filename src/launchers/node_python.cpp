#include "launchers/node_python.hpp"

#include "platform/signals.hpp"

namespace xdist
{
std::string explain_end_of_agent(const std::string& node, const std::string& python, int code, std::string_view errors)
{
    if (contains(errors, "No module named 'xeus_distributed"))
    {
        return fmt::format("node {}{} xeus-distributed in {}; install the notebook's version there, or name another "
                           "Python with python=",
                           node, contains(errors, "'xeus_distributed.") ? " has an older" : " has no", python);
    }
    if (code == 126 || code == 127)
    {
        return fmt::format("node {} cannot run {} ({}); name its Python with python=", node, python, last_line(errors));
    }
    if (code > 128)
    {
        return fmt::format("node {} was lost: its agent died of {}", node, signal_name(code - 128));
    }
    return fmt::format("node {} was lost: {}", node, trim(errors).empty() ? "its agent ended" : last_line(errors));
}

std::string last_line(std::string_view text)
{
    text = trim(text);
    return std::string(trim(text.substr(text.rfind('\n') + 1)));
}
} // namespace xdist
