#include "options/command.hpp"

#include <algorithm>

#include "errors.hpp"
#include "options/home.hpp"
#include "options/option_table.hpp"
#include "options/words.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
void check_name(const std::string& name)
{
    if (contains(name, "=") || name.starts_with('-'))
    {
        throw usage_error("options go after %%distributed, with two percent signs, on the first line of a cell");
    }
    if (const auto names = command_names(); std::ranges::find(names, name) == names.end())
    {
        throw usage_error(fmt::format("unknown command '{}'; did you mean {}? (%distributed? lists them)",
                                      shorten(name, 80), nearest(name, names)));
    }
}

std::string word_for(const std::string& command, const std::string& typed, const expander& expand)
{
    const auto text = expand(
        typed, command == "forget" || command == "recover" || command == "show" ? field_use::list : field_use::value);
    if (const auto state = as_switch(text); state && command == "auto")
    {
        return *state ? "on" : "off";
    }
    return command == "export" ? path_with_home(text) : text;
}
} // namespace

strings command_names()
{
    return {"status", "stop",   "logs",   "config", "check", "export", "recover",
            "jobs",   "attach", "forget", "debug",  "auto",  "runs",   "show"};
}

command parse_command(std::string_view line, const expander& expand)
{
    const auto words = option_words(line);
    command result{.name = words.empty() ? "status" : words[0].text, .options = "", .words = {}};
    check_name(result.name);
    if (result.name == "config" || result.name == "check")
    {
        result.options = words.size() > 1 ? line.substr(words[1].start) : "";
        return result;
    }
    for (std::size_t index = 1; index < words.size(); ++index)
    {
        result.words.push_back(word_for(result.name, words[index].text, expand));
    }
    const bool takes_none = result.name == "status" || result.name == "jobs";
    const bool takes_one = std::set<std::string>{"stop", "attach", "debug", "auto"}.contains(result.name);
    if ((takes_none && !result.words.empty()) || ((takes_one || result.name == "runs") && result.words.size() > 1))
    {
        throw usage_error(
            fmt::format("%distributed {} does not take '{}'", result.name, shorten(result.words.back(), 80)));
    }
    if ((result.name == "attach" || result.name == "forget") && result.words.empty())
    {
        throw usage_error(fmt::format("%distributed {} needs a job's name; %distributed jobs lists them", result.name));
    }
    if (result.name == "show" && result.words.empty())
    {
        throw usage_error("%distributed show needs a run's name; %distributed runs lists them");
    }
    // People copy the option that gave the name. For stop, the prefix also tells a group from a job of the same name.
    for (auto& word : result.words)
    {
        for (const std::string prefix : {"group=", "background="})
        {
            if ((takes_one || result.name == "forget") && word.starts_with(prefix))
            {
                word.erase(0, prefix.size());
                result.options = prefix;
            }
        }
        // Without a name, stop would end every group.
        if (word.empty())
        {
            throw usage_error(fmt::format("%distributed {} was given an empty name", result.name));
        }
    }
    return result;
}
} // namespace xdist
