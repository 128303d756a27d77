#include "options/option_table.hpp"

#include <algorithm>
#include <charconv>

#include "errors.hpp"
#include "limits.hpp"
#include "options/words.hpp"
#include "text/printable.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
using value_text = const std::string&;

int count_up_to(value_text value, int most, std::string_view alternative = "")
{
    const auto count = to_integer(value);
    if (!count || *count < 1 || *count > most)
    {
        throw usage_error(fmt::format("expected a whole number from 1 to {}{}", most, alternative));
    }
    return static_cast<int>(*count);
}

std::string one_of(value_text value, const strings& choices)
{
    if (std::ranges::find(choices, value) == choices.end())
    {
        throw usage_error(
            fmt::format("expected one of {}; did you mean {}?", join(choices, ", "), nearest(value, choices)));
    }
    return value;
}

bool is_on(value_text value)
{
    const auto state = as_switch(value);
    if (!state)
    {
        throw usage_error("expected on or off");
    }
    return *state;
}

std::string split_mode(value_text value)
{
    const auto state = as_switch(value);
    const auto mode = state ? std::string(*state ? "on" : "off") : one_of(lowercase(value), {"on", "always", "off"});
    return mode == "off" ? "" : mode;
}

double seconds_in(value_text value, bool allows_zero = false)
{
    constexpr double year = 365 * 24 * 3600;
    double seconds = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), seconds);
    if (error == std::errc() && end == value.data() + value.size() && (seconds > 0 || (allows_zero && seconds == 0)) &&
        seconds <= year)
    {
        return seconds;
    }
    throw usage_error(
        fmt::format("expected a number of seconds, {} a year", allows_zero ? "from 0 to" : "above 0 and at most"));
}

std::optional<double> minutes_or_off(value_text value)
{
    if (const auto state = as_switch(value))
    {
        return *state ? cell_options().autosave : std::nullopt;
    }
    try
    {
        return seconds_in(value);
    }
    catch (const usage_error&)
    {
        throw usage_error("expected a number of minutes above 0, or off");
    }
}

std::optional<double> hours_or_none(value_text value)
{
    constexpr double year = 365 * 24;
    double hours = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), hours);
    if (error == std::errc() && end == value.data() + value.size() && hours > 0 && hours <= year)
    {
        return hours;
    }
    if (is_none(value))
    {
        return std::nullopt;
    }
    throw usage_error("expected a number of hours, above 0 and at most a year, such as 11.5");
}

std::optional<std::uintmax_t> size_or_none(value_text value)
{
    static const std::map<std::string, double> units{{"mb", 1e6},     {"gb", 1e9},     {"tb", 1e12},
                                                     {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40},
                                                     {"m", 0x1p20},   {"g", 0x1p30},   {"t", 0x1p40}};
    double number = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
    const auto unit = units.find(lowercase(trim(end)));
    if (error == std::errc() && unit != units.end() && number * unit->second >= 1e6 && number * unit->second < 1e18)
    {
        return static_cast<std::uintmax_t>(number * unit->second);
    }
    if (is_none(value))
    {
        return std::nullopt;
    }
    throw usage_error("expected a size of 1MB or more with its unit, such as 5GiB or 500MB");
}

/// Splits at the commas that are outside brackets and quotes, since an expression has commas of its own.
strings outer_parts(std::string_view text)
{
    strings parts(1);
    int depth = 0;
    char quote = 0;
    for (const char c : text)
    {
        if (quote != 0)
        {
            quote = c == quote ? '\0' : quote;
        }
        else if (c == '"' || c == '\'')
        {
            quote = c;
        }
        else if (c == ',' && depth == 0)
        {
            parts.emplace_back();
            continue;
        }
        else
        {
            depth += static_cast<int>(c == '(' || c == '[' || c == '{');
            depth -= static_cast<int>(c == ')' || c == ']' || c == '}');
        }
        parts.back() += c;
    }
    return parts;
}

/// Brackets and quotes are allowed because `{a_list}` expands to a list that has them.
strings list_items(std::string_view value)
{
    if (value.size() >= 2 && (value.starts_with('[') || value.starts_with('(')) &&
        (value.ends_with(']') || value.ends_with(')')))
    {
        value = value.substr(1, value.size() - 2);
    }
    auto items = outer_parts(value);
    for (auto& item : items)
    {
        item = std::string(trim(item));
        if (item.size() >= 2 && item.front() == '\'' && item.back() == '\'')
        {
            item = item.substr(1, item.size() - 2);
        }
    }
    if (items.size() > 1 && items.back().empty())
    {
        items.pop_back();
    }
    return items;
}

std::vector<int> indices(value_text value, bool allows_negative)
{
    constexpr auto most = static_cast<std::int64_t>(limits::ranks_per_node) * limits::nodes;
    std::vector<int> result;
    std::set<std::int64_t> seen;
    for (const auto& item : list_items(value))
    {
        const auto ends = allows_negative && item.starts_with('-') ? strings{item} : split(item, '-');
        const auto first = to_integer(ends.front());
        const auto last = to_integer(ends.back());
        if (ends.size() > 2 || !first || !last || *first > *last || *last >= most || *first < -most)
        {
            throw usage_error("expected indices such as 0,2 or 0-3");
        }
        for (auto index = *first; index <= *last; ++index)
        {
            if (!seen.insert(index).second)
            {
                throw usage_error(fmt::format("{} is listed twice", index));
            }
            result.push_back(static_cast<int>(index));
        }
    }
    return result;
}

std::optional<std::vector<int>> indices_or_all(value_text value, bool allows_negative)
{
    if (value == "all")
    {
        return std::nullopt;
    }
    return is_none(value) ? std::vector<int>() : indices(value, allows_negative);
}

bool is_identifier(value_text value)
{
    const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; };
    return !value.empty() && std::isdigit(static_cast<unsigned char>(value[0])) == 0 &&
           std::ranges::all_of(value, allowed);
}

std::string identifier(value_text value)
{
    if (!is_identifier(value))
    {
        throw usage_error("expected the name of a variable");
    }
    return value;
}

void add_names(strings& names, value_text value)
{
    if (is_none(value))
    {
        return;
    }
    for (const auto& item : list_items(value))
    {
        if (std::ranges::find(names, item) == names.end())
        {
            names.push_back(identifier(item));
        }
    }
}

/// Each item is a name, `name=expression`, or an attribute such as `trainer.model`, which stands for its last name.
void add_results(cell_options& options, strings& names, value_text value)
{
    for (const auto& item : is_none(value) ? strings() : list_items(value))
    {
        const auto equals = item.find('=');
        const bool is_named = equals != std::string::npos;
        const auto parts = is_named ? strings{std::string(trim(item.substr(0, equals)))} : split(item, '.');
        if (!std::ranges::all_of(parts, is_identifier) || (is_named && trim(item.substr(equals + 1)).empty()))
        {
            throw usage_error(
                "expected the name of a variable, an attribute such as trainer.model, or name=expression");
        }
        const auto& name = parts.back();
        const auto expression = is_named ? std::string(trim(item.substr(equals + 1))) : item;
        if (std::ranges::find(names, name) == names.end())
        {
            names.push_back(name);
            if (expression != name)
            {
                options.expressions[name] = expression;
            }
        }
        else if (lookup(options.expressions, name).value_or(name) != expression)
        {
            throw usage_error(fmt::format("two results would both be `{}`; write other={} for one", name, expression));
        }
    }
}

void add_variable(cell_options& options, value_text value)
{
    const auto equals = value.find('=');
    if (equals == 0 || equals == std::string::npos)
    {
        throw usage_error("expected env=NAME=VALUE");
    }
    const auto name = value.substr(0, equals);
    if (name == "RANK" || name == "LOCAL_RANK" || name == "WORLD_SIZE" || name == "LOCAL_WORLD_SIZE")
    {
        throw usage_error(name + " is set for each rank, from nprocs= and nodes=");
    }
    options.env[name] = value.substr(equals + 1);
}

strings srun_flags(value_text value)
{
    auto flags = is_none(value) ? strings() : shell_words(value, "slurm");
    // srun would run any other first word as the program.
    if (!flags.empty() && !flags.front().starts_with('-'))
    {
        throw usage_error("expected flags for srun, such as --partition=gpu");
    }
    return flags;
}

std::string job_name(value_text value)
{
    if (!is_job_name(value))
    {
        throw usage_error(fmt::format(
            "expected a name of up to {} letters, digits, '_', '-' and '.', that starts with neither of the last two",
            limits::job_name));
    }
    return value;
}

std::string text_or_none(value_text value)
{
    if (value.empty())
    {
        throw usage_error("expected a value");
    }
    return is_none(value) ? "" : value;
}

/// ssh hands a host's name to a shell if the user has a ProxyCommand, so the name must hold no shell syntax.
bool is_address(std::string_view text)
{
    const auto is_plain = [](unsigned char c)
    { return std::isalnum(c) != 0 || contains("._-@:/+", std::string(1, static_cast<char>(c))); };
    return !text.empty() && !text.starts_with('-') && !contains(text, "@-") && !contains(text, "/-") &&
           std::ranges::all_of(text, is_plain);
}

strings host_names(value_text value)
{
    strings hosts;
    if (is_none(value))
    {
        return hosts;
    }
    for (const auto& host : list_items(value))
    {
        if (!is_address(host))
        {
            throw usage_error(
                fmt::format("'{}' is not a host as ssh takes it, such as gpu1 or me@gpu1", shorten(host, 60)));
        }
        if (std::ranges::find(hosts, host) != hosts.end())
        {
            throw usage_error(fmt::format("'{}' is there twice; nprocs= sets the ranks on each host", host));
        }
        hosts.push_back(host);
        if (hosts.size() > limits::nodes)
        {
            throw usage_error(fmt::format("expected at most {} hosts", limits::nodes));
        }
    }
    if (hosts.empty())
    {
        throw usage_error("expected a host");
    }
    return hosts;
}

std::string ray_address(value_text value)
{
    if (value != "auto" && (!is_address(value) || !to_integer(value.substr(value.rfind(':') + 1)) ||
                            !contains(value, ":") || value.starts_with("http")))
    {
        throw usage_error("expected auto, HOST:PORT or ray://HOST:PORT");
    }
    return value;
}

std::string program_path(value_text value)
{
    if (value.empty() || value.starts_with('-') || value.find_first_of("\n\r\\") != std::string::npos)
    {
        throw usage_error("expected the path of a program");
    }
    return value;
}
} // namespace

bool is_job_name(std::string_view text)
{
    const auto starts = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; };
    const auto goes_on = [&](unsigned char c) { return starts(c) || c == '-' || c == '.'; };
    // An earlier job gets a number after its name, which does not count towards the length limit.
    const auto dot = text.rfind('.');
    const auto length =
        dot != std::string_view::npos && to_integer(text.substr(dot + 1)) && text.size() - dot < 8 ? dot : text.size();
    return !text.empty() && length <= limits::job_name && starts(static_cast<unsigned char>(text[0])) &&
           std::ranges::all_of(text, goes_on);
}

const std::vector<option_spec>& option_table()
{
    using enum value_kind;
    // clang-format off
    static const std::vector<option_spec> table{
        {"nprocs", plain, "nprocs=N|auto", "ranks per node; auto is one per visible GPU or TPU chip", "auto",
         [](cell_options& o, value_text v) {
             o.nprocs = v == "auto" ? std::nullopt : std::optional(count_up_to(v, limits::ranks_per_node, ", or auto"));
         }},
        {"split", plain, "split=on|always", "run the cell in the notebook, and share its models' work out over the GPUs", "off",
         [](cell_options& o, value_text v) { o.split = split_mode(v); }},
        {"init", optional, "init=gloo|nccl|xla|jax|auto", "select the device and start that runtime before the cell", "none",
         [](cell_options& o, value_text v) {
             o.init = is_none(v) ? "" : one_of(v, {"gloo", "nccl", "xla", "jax", "auto"});
         }},
        {"gpus", list, "gpus=0,2|none", "the GPUs to use, as indices into the visible ones", "all",
         [](cell_options& o, value_text v) { o.gpus = indices_or_all(v, false); }},
        {"args", arguments, "args=\"--lr 0.1\"", "sys.argv[1:] in the ranks, split as a shell would", "empty",
         [](cell_options& o, value_text v) { o.args = shell_words(v, "args"); }},
        {"env", assignment, "env=NAME=VALUE", "an extra variable for the ranks; may repeat", "none", add_variable},
        {"timeout", optional, "timeout=SECONDS", "stop the cell and show where each rank was", "none",
         [](cell_options& o, value_text v) { o.timeout = is_none(v) ? std::nullopt : std::optional(seconds_in(v)); }},
        {"push", variables, "push=a,b", "send these names even if the cell does not visibly use them", "none",
         [](cell_options& o, value_text v) { add_names(o.push, v); }},
        {"pull", variables, "pull=a,b.c,d=f(x)", "afterwards, bind rank 0's values in the notebook", "none",
         [](cell_options& o, value_text v) { add_results(o, o.pull, v); }},
        {"gather", variables, "gather=a,b", "afterwards, bind a list of every rank's value", "none",
         [](cell_options& o, value_text v) { add_results(o, o.gather, v); }},
        {"show", list, "show=0,2", "whose output appears in the cell; failures always do", "all",
         [](cell_options& o, value_text v) { o.show = indices_or_all(v, true); }},
        {"logs", path, "logs=DIR", "keep the rank logs there", "a temp folder",
         [](cell_options& o, value_text v) { o.logs = text_or_none(v); }},
        {"throttle", plain, "throttle=off", "never shorten output in the cell", "on",
         [](cell_options& o, value_text v) { o.throttle = is_on(v); }},
        {"group", name, "group=NAME", "keep the ranks and their variables for later cells", "none",
         [](cell_options& o, value_text v) { o.group = text_or_none(v); }},
        {"ranks", list, "ranks=0,2", "in a group: run on these ranks only", "all",
         [](cell_options& o, value_text v) { o.ranks = v == "all" ? std::nullopt : std::optional(indices(v, true)); }},
        {"each", expression, "each=NAME", "sweep: run the cell once per item of NAME, nprocs at a time", "none",
         [](cell_options& o, value_text v) { o.each = text_or_none(v); }},
        {"as", variables, "as=VAR", "in a sweep: the variable that holds the item", "none",
         [](cell_options& o, value_text v) { o.as = is_none(v) ? "" : identifier(v); }},
        {"nodes", optional, "nodes=M", "run on M nodes of Slurm, or of Ray", "this machine",
         [](cell_options& o, value_text v) { o.nodes = is_none(v) ? std::nullopt : std::optional(count_up_to(v, limits::nodes)); }},
        {"slurm", flags, "slurm=\"FLAGS\"", "flags for srun", "none",
         [](cell_options& o, value_text v) { o.slurm = srun_flags(v); }},
        {"allocation", optional, "allocation=new", "ask Slurm for a new job, even from inside one", "current",
         [](cell_options& o, value_text v) { o.new_allocation = !is_none(v) && one_of(v, {"new", "current"}) == "new"; }},
        {"hosts", list, "hosts=a,b", "run on these machines, through ssh", "none",
         [](cell_options& o, value_text v) { o.hosts = host_names(v); }},
        {"ray", optional, "ray=ADDRESS|auto", "run on a Ray cluster", "none",
         [](cell_options& o, value_text v) { o.ray = is_none(v) ? "" : ray_address(v); }},
        {"python", path, "python=PATH", "the Python of the other machines", "as the notebook's",
         [](cell_options& o, value_text v) { o.python = is_none(v) ? "" : program_path(v); }},
        {"standby", plain, "standby=off", "start the ranks cold, not from templates", "on",
         [](cell_options& o, value_text v) { o.standby = is_on(v); }},
        {"setup", name, "setup=NAME", "run this cell in the notebook now, and in every later rank", "none",
         [](cell_options& o, value_text v) { o.setup = text_or_none(v); }},
        {"state", plain, "state=off", "send no seeds, logging set-up or other library state", "on",
         [](cell_options& o, value_text v) { o.state = is_on(v); }},
        {"grace", plain, "grace=SECONDS", "how long a rank that is handling a Stop may take", "30",
         [](cell_options& o, value_text v) { o.grace = seconds_in(v, true); }},
        {"restarts", optional, "restarts=N", "after a failure, start all the ranks again, up to N times", "0",
         [](cell_options& o, value_text v) {
             o.restarts = v == "0" || is_none(v) ? 0 : count_up_to(v, limits::restarts, ", or 0");
         }},
        {"view", optional, "view=tabs|plain", "one tab for each rank; or every line as it was written", "auto",
         [](cell_options& o, value_text v) { o.view = is_none(v) || v == "auto" ? "" : one_of(v, {"tabs", "plain", "auto"}); }},
        {"verify", plain, "verify=on", "compare each collective across the ranks before it runs", "off",
         [](cell_options& o, value_text v) { o.verify = is_on(v); }},
        {"profile", path, "profile=FILE", "profile the cell, and write one trace with a lane for each rank", "none",
         [](cell_options& o, value_text v) { o.profile = text_or_none(v); }},
        {"debug", plain, "debug=on", "a failing rank waits at a post-mortem prompt", "off",
         [](cell_options& o, value_text v) { o.debug = is_on(v); }},
        {"per_trial", plain, "per_trial=K", "in a sweep: ranks and GPUs for each trial", "1",
         [](cell_options& o, value_text v) { o.per_trial = count_up_to(v, limits::ranks_per_node); }},
        {"background", name, "background=NAME", "start the job, and give the notebook back", "none",
         [](cell_options& o, value_text v) { o.background = is_none(v) ? "" : job_name(v); }},
        {"into", name, "into=NAME", "run this cell inside that background job, at its next step", "none",
         [](cell_options& o, value_text v) { o.into = is_none(v) ? "" : job_name(v); }},
        {"store", path, "store=DIR", "keep runs and their saves there", "$XDG_STATE_HOME/xeus-distributed",
         [](cell_options& o, value_text v) { o.store = text_or_none(v); }},
        {"store_limit", optional, "store_limit=SIZE", "the most that the store takes for what nobody asked to keep", "none",
         [](cell_options& o, value_text v) { o.store_limit = size_or_none(v); }},
        {"autosave", plain, "autosave=MINUTES|off", "how often what is being trained is saved", "10",
         [](cell_options& o, value_text v) { o.autosave = minutes_or_off(v); }},
        {"resume", plain, "resume=on", "go on from where this cell's last run ended", "off",
         [](cell_options& o, value_text v) { o.resume = (o.resumes_always = lowercase(v) == "always") || is_on(v); }},
        {"stop_after", optional, "stop_after=HOURS", "end the training by then, at a step, and run the rest of the cell", "none",
         [](cell_options& o, value_text v) { o.stop_after = hours_or_none(v); }},
        {"accelerate", path, "accelerate=FILE|default", "give the ranks what accelerate launch makes of that configuration", "none",
         [](cell_options& o, value_text v) { o.accelerate = text_or_none(v); }},
    };
    // clang-format on
    return table;
}

const option_spec* option_named(std::string_view name)
{
    const auto found = std::ranges::find(option_table(), name, &option_spec::name);
    return found == option_table().end() ? nullptr : &*found;
}

bool is_none(std::string_view value)
{
    return value == "none" || value == "None";
}

std::optional<bool> as_switch(std::string_view value)
{
    static const std::map<std::string, bool> states{{"on", true},     {"true", true}, {"yes", true},  {"off", false},
                                                    {"false", false}, {"no", false},  {"none", false}};
    const auto found = states.find(lowercase(value));
    return found == states.end() ? std::nullopt : std::optional(found->second);
}

std::string as_meant(const option_spec& option, const std::string& value)
{
    using enum value_kind;
    if ((option.kind == name || option.kind == path) && (printable(value) != value || contains(value, "\n")))
    {
        throw usage_error("it holds a control character");
    }
    const bool is_python = option.kind == variables || option.kind == expression;
    const bool is_free_text = option.kind == arguments || option.kind == assignment;
    const auto state = as_switch(value);
    if (!state || option.kind == plain || is_free_text || (is_python && value != "True" && value != "False"))
    {
        return value;
    }
    if (*state)
    {
        throw usage_error(fmt::format("this option is no switch, and takes a value, as in {}", option.usage));
    }
    return "none";
}

strings option_names()
{
    strings names;
    for (const auto& option : option_table())
    {
        names.push_back(option.name);
    }
    return names;
}

std::string option_help()
{
    std::string help;
    for (const auto& option : option_table())
    {
        help += fmt::format("{:<29}{} [{}]\n", option.usage, option.meaning, option.fallback);
    }
    return help;
}
} // namespace xdist
