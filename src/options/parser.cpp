#include "options/parser.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "errors.hpp"
#include "limits.hpp"
#include "options/home.hpp"
#include "options/option_table.hpp"
#include "options/read_only_store.hpp"
#include "options/words.hpp"
#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t quoted_length = 80;

const option_spec* find_option(std::string_view name)
{
    if (name == "-n")
    {
        name = "nprocs";
    }
    if (name.starts_with("--"))
    {
        name.remove_prefix(2);
    }
    return option_named(name);
}

[[noreturn]] void refuse_unknown(const std::string& name)
{
    // Other launchers use these words, and the nearest option by spelling would be wrong.
    static const std::map<std::string, std::string> synonyms{{"num_processes", "nprocs"},
                                                             {"nproc_per_node", "nprocs"},
                                                             {"nproc-per-node", "nprocs"},
                                                             {"world_size", "nprocs"},
                                                             {"n", "nprocs"},
                                                             {"backend", "init"},
                                                             {"devices", "gpus"},
                                                             {"max_restarts", "restarts"},
                                                             {"max-restarts", "restarts"},
                                                             {"targets", "ranks"},
                                                             {"nnodes", "nodes"},
                                                             {"ssh", "hosts"}};
    const auto bare = name.substr(std::min(name.find_first_not_of('-'), name.size()));
    if (bare == "noblock" || bare == "block" || bare == "no-block")
    {
        throw usage_error(fmt::format("there is no {}. Use background=NAME to get the notebook back while the ranks "
                                      "run, or group=NAME to keep them and their variables for the next cell",
                                      name));
    }
    auto suggestion = to_integer(name) || (bare.starts_with('n') && to_integer(bare.substr(1)))
                          ? "nprocs"
                          : nearest(bare, option_names());
    if (synonyms.contains(bare))
    {
        suggestion = synonyms.at(bare);
    }
    throw usage_error(fmt::format("unknown option '{}'; did you mean {}=? (%%distributed? lists them)",
                                  shorten(name, quoted_length), suggestion));
}

bool may_repeat(std::string_view name)
{
    return name == "env" || name == "push" || name == "pull" || name == "gather";
}

bool starts_option(const word& next)
{
    return next.equals != std::string::npos && find_option(next.text.substr(0, next.equals)) != nullptr;
}

/// Reads the setting that starts at `words[at]`, and moves `at` past it.
setting take_setting(const std::vector<word>& words, std::size_t& at)
{
    const auto& first = words[at++];
    const auto name = first.text.substr(0, first.equals);
    const auto* option = find_option(name);
    if (option == nullptr)
    {
        refuse_unknown(name.empty() ? first.text : name);
    }

    const word* holder = &first;
    if (first.equals == std::string::npos && at < words.size() && words[at].equals == 0)
    {
        holder = &words[at++];
    }
    const bool has_equals = holder->equals != std::string::npos;
    auto value = has_equals ? holder->text.substr(holder->equals + 1) : "";
    if (value.empty() && !holder->quoted)
    {
        const bool value_follows = (has_equals || name.starts_with('-')) && at < words.size() &&
                                   (words[at].quoted || !starts_option(words[at]));
        if (!value_follows)
        {
            throw usage_error(fmt::format("'{}' needs a value, as in {}", name, option->usage));
        }
        value = words[at++].text;
    }
    // People type lists with a blank after the comma.
    while (value.ends_with(',') && at < words.size() && words[at].equals == std::string::npos &&
           !words[at].text.starts_with('-'))
    {
        value += words[at++].text;
    }
    return {.name = option->name, .value = value};
}

std::string filled(const setting& typed, const expander& expand)
{
    switch (find_option(typed.name)->kind)
    {
    case value_kind::arguments: return expand_words(typed.value, typed.name, expand, field_use::argument);
    case value_kind::flags: return expand_words(typed.value, typed.name, expand, field_use::list);
    case value_kind::list:
    case value_kind::variables: return expand(typed.value, field_use::list);
    case value_kind::assignment: return expand(typed.value, field_use::assignment);
    case value_kind::expression: return expand(typed.value, field_use::expression);
    default: return expand(typed.value, field_use::value);
    }
}

bool has_fields(std::string_view value)
{
    return value.find_first_of("{$") != std::string_view::npos;
}

/// Any free text that was filled in may be a secret, and so may a value typed under a name such as HF_TOKEN.
std::optional<std::string> stand_in_for(const std::string& typed, const setting& one)
{
    static const std::set<std::string> telling{"token",  "key",        "apikey", "secret",      "password",
                                               "passwd", "passphrase", "pass",   "credentials", "auth"};
    const auto kind = find_option(one.name)->kind;
    const bool is_free_text = kind == value_kind::assignment || kind == value_kind::arguments ||
                              kind == value_kind::flags || kind == value_kind::expression;
    if (is_free_text && typed != one.value)
    {
        return typed;
    }
    if (kind != value_kind::assignment)
    {
        return std::nullopt;
    }
    const auto equals = typed.find('=');
    const auto name = typed.substr(0, equals);
    const auto parts = split(lowercase(name), '_');
    const bool is_secret = std::ranges::any_of(parts, [](const std::string& part) { return telling.contains(part); });
    return is_secret && equals != std::string::npos ? std::optional(name + "=…") : std::nullopt;
}

/// Returns the value as it was understood.
std::string apply(cell_options& options, const setting& one)
{
    try
    {
        const auto& option = *find_option(one.name);
        auto value = as_meant(option, one.value);
        option.apply(options, value);
        return value;
    }
    catch (const usage_error& error)
    {
        throw usage_error(fmt::format("{}={}: {}", one.name, shorten(one.shown(), quoted_length), error.what()));
    }
}

bool needs_quotes(const std::string& value)
{
    // Text between a field's braces is read as it is, and so needs no quotes.
    const auto start = value.find('{');
    const bool is_one_field = start != std::string::npos && value.size() < 1024 && value.ends_with('}') &&
                              value.find_first_of("{}", start + 1) == value.size() - 1;
    const auto is_plain = [](unsigned char c)
    { return std::isalnum(c) != 0 || contains("_,./=-$~", std::string(1, static_cast<char>(c))); };
    return value.empty() || !std::ranges::all_of(value.substr(0, is_one_field ? start : value.size()), is_plain);
}

bool names(const settings& all, std::string_view name)
{
    return std::ranges::find(all, name, &setting::name) != all.end();
}

void require(bool condition, const std::string& message)
{
    if (!condition)
    {
        throw usage_error(message);
    }
}

bool turns_on(const settings& line, std::string_view name)
{
    const auto found = std::ranges::find(line, name, &setting::name);
    return found != line.end() && !is_none(found->value);
}

bool applies_inside_a_job(const std::string& name)
{
    static const std::set<std::string> those{"into",     "push",    "pull", "gather", "ranks", "show",
                                             "throttle", "timeout", "logs", "view",   "store"};
    return those.contains(name);
}

bool applies_to_a_split(const std::string& name)
{
    static const std::set<std::string> those{"split", "nprocs",   "gpus",   "env",        "logs",       "standby",
                                             "store", "autosave", "resume", "stop_after", "store_limit"};
    return those.contains(name);
}

bool splits(const settings& all)
{
    const auto found = std::ranges::find(all, "split", &setting::name);
    return found != all.end() && as_switch(found->value).value_or(true);
}

bool resumes(const settings& all)
{
    const auto found = std::ranges::find(all, "resume", &setting::name);
    return found != all.end() && as_switch(found->value).value_or(true);
}

/// Defaults that are meant for ordinary cells must not make every other kind of cell an error.
settings defaults_for(const settings& line, settings defaults)
{
    const auto drop_if = [&](bool condition, const std::set<std::string>& dropped)
    { std::erase_if(defaults, [&](const setting& one) { return condition && dropped.contains(one.name); }); };
    drop_if(!std::ranges::all_of(line, applies_to_a_split, &setting::name), {"split"});
    const bool is_split = splits(override_settings(defaults, line));
    std::erase_if(defaults, [&](const setting& one) { return is_split && !applies_to_a_split(one.name); });
    drop_if(turns_on(line, "each"), {"group", "ranks", "pull"});
    // A sweep goes to Slurm only when its own line says so.
    const bool names_slurm = names(line, "nodes") || turns_on(line, "slurm") || names(line, "allocation");
    drop_if(turns_on(line, "each") && !names_slurm && !turns_on(defaults, "ray") && !turns_on(line, "ray"),
            {"nodes", "slurm", "allocation"});
    drop_if(turns_on(line, "hosts"), {"nodes", "slurm", "allocation", "ray"});
    drop_if(turns_on(line, "ray"), {"slurm", "allocation", "hosts"});
    drop_if(turns_on(line, "slurm") || turns_on(line, "allocation"), {"hosts", "ray"});
    drop_if(turns_on(line, "background"), {"group", "ranks", "debug"});
    drop_if(turns_on(line, "into"), {"ranks", "logs"});
    std::erase_if(defaults,
                  [&](const setting& one) { return turns_on(line, "into") && !applies_inside_a_job(one.name); });
    // Turning an option off also turns off the default that only makes sense with it.
    drop_if(names(line, "each") && !turns_on(line, "each"), {"as"});
    drop_if(names(line, "group") && !turns_on(line, "group"), {"ranks"});
    drop_if(names(line, "nodes") && !turns_on(line, "nodes"), {"slurm", "allocation", "hosts", "ray"});
    drop_if(names(line, "ray") && !turns_on(line, "ray") && turns_on(defaults, "ray"), {"nodes"});
    const auto all = override_settings(defaults, line);
    drop_if(turns_on(all, "each") || turns_on(all, "group"), {"restarts"});
    drop_if(!turns_on(all, "each"), {"per_trial"});
    drop_if(turns_on(all, "group") || turns_on(all, "setup"), {"resume"});
    drop_if(resumes(line), {"group", "ranks"});
    return defaults;
}

void settle_nodes(cell_options& options)
{
    const bool has_hosts = !options.hosts.empty();
    const bool has_ray = !options.ray.empty();
    const bool has_slurm = !options.slurm.empty() || options.new_allocation;
    require(std::ranges::count(std::array{has_hosts, has_ray, has_slurm}, true) <= 1,
            "only one of hosts=, ray= and Slurm's options can say where the ranks run");
    if (has_hosts)
    {
        const auto count = static_cast<int>(options.hosts.size());
        require(options.nodes.value_or(count) == count,
                fmt::format("nodes= contradicts hosts=, which names {}; leave it out", count));
        options.nodes = count;
    }
    if ((has_ray || has_slurm) && !options.nodes)
    {
        options.nodes = 1;
    }
    require(options.nodes || options.python.empty() || !options.given.contains("python") || !options.group.empty(),
            "python= is for other machines, and needs hosts=, ray= or nodes=");
}

void check_combination(const cell_options& options)
{
    for (const auto& name : options.given)
    {
        require(options.into.empty() || applies_inside_a_job(name),
                fmt::format("{}= cannot go with into=: the cell runs in the job's ranks as they are", name));
        require(options.split.empty() || applies_to_a_split(name),
                fmt::format("{}= cannot go with split=: the cell runs once, in the notebook and on its variables, and "
                            "uses only this machine. Leave {}= out",
                            name, name));
    }
    require(options.per_trial == 1 || options.is_sweep(), "per_trial= is for a sweep, and needs each= and as=");
    require(options.per_trial * options.nprocs.value_or(1) <= limits::ranks_per_node,
            fmt::format("nprocs= trials of per_trial= ranks are more than {} processes", limits::ranks_per_node));
    require(options.background.empty() || !options.debug,
            "debug=on cannot go with background=: nobody may be there for the prompt");
    require(options.background.empty() || options.group.empty(),
            "background= cannot go with group=: the job has ranks of its own. Reach them with into=");
    require(options.each.empty() == options.as.empty(), "each= and as= go together, as in each=configs as=config");
    require(!options.ranks || !options.group.empty() || !options.into.empty(),
            "ranks= needs group= or into=: fresh ranks all run the cell");
    for (const char* name : {"push", "pull", "gather", "each", "background", "resume", "stop_after"})
    {
        require(options.setup.empty() || !options.given.contains(name),
                fmt::format("{}= cannot go with setup=: that cell runs in the notebook, and starts no ranks", name));
    }
    if (options.is_sweep())
    {
        require(options.group.empty(), "each= cannot go with group=: every trial gets a fresh process");
        require(options.pull.empty(), "pull= has no meaning in a sweep; use gather=");
    }
    require(options.restarts == 0 || options.group.empty(),
            "restarts= cannot go with group=: new ranks would not have the group's variables");
    require(!options.resume || options.group.empty(),
            "resume= cannot go with group=: after a lost session, no rank has the group's variables");
    require(options.restarts == 0 || !options.is_sweep(),
            "restarts= cannot go with each=: a failed trial stops no other, so sweep over the failed items again");
    for (const auto& name : options.pull)
    {
        require(std::ranges::find(options.gather, name) == options.gather.end(),
                fmt::format("'{}' is in both pull= and gather=", name));
    }
}
} // namespace

settings parse_settings(std::string_view line, const expander& expand)
{
    require(line.size() <= limits::option_line,
            fmt::format("the option line is longer than {}", format_bytes(limits::option_line)));
    const auto words = option_words(line);
    settings result;
    cell_options trial;
    for (std::size_t at = 0; at < words.size();)
    {
        auto one = take_setting(words, at);
        const auto typed = one.value;
        one.value = has_fields(typed) ? filled(one, expand) : typed;
        one.stand_in = stand_in_for(typed, one);
        require(one.value.size() <= limits::option_line,
                fmt::format("{}= is longer than {}", one.name, format_bytes(limits::option_line)));
        require(one.value.find('\0') == std::string::npos, one.name + "= holds a NUL character");
        require(may_repeat(one.name) || !names(result, one.name), fmt::format("'{}' is given twice", one.name));
        one.value = apply(trial, one);
        result.push_back(std::move(one));
    }
    return result;
}

bool reads_as_options(std::string_view line)
{
    try
    {
        const auto words = option_words(line);
        cell_options trial;
        for (std::size_t at = 0; at < words.size();)
        {
            if (const auto one = take_setting(words, at); !has_fields(one.value))
            {
                apply(trial, one);
            }
        }
        return !words.empty();
    }
    catch (const usage_error&)
    {
        return false;
    }
}

settings override_settings(settings older, const settings& newer)
{
    std::erase_if(older, [&](const setting& one) { return one.name != "env" && names(newer, one.name); });
    older.insert(older.end(), newer.begin(), newer.end());
    return older;
}

cell_options resolve_options(const settings& defaults, const settings& line)
{
    cell_options options;
    options.in_effect = override_settings(defaults_for(line, defaults), line);
    for (const auto& one : options.in_effect)
    {
        apply(options, one);
    }
    for (const auto& one : line)
    {
        options.given.insert(one.name);
    }
    settle_nodes(options);
    check_combination(options);
    fill_in_homes(options);
    settle_store(options);
    return options;
}

cell_options with_fallbacks(const cell_options& options, const settings& fallbacks)
{
    auto filled = resolve_options(override_settings(fallbacks, options.in_effect), {});
    filled.given = options.given;
    return filled;
}

std::string format_settings(const settings& all)
{
    strings words;
    for (const auto& one : all)
    {
        const auto& value = one.shown();
        words.push_back(fmt::format("{}={}", one.name, needs_quotes(value) ? in_quotes(value) : value));
    }
    return join(words, " ");
}
} // namespace xdist
