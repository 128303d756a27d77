#include "run/session.hpp"

#include "errors.hpp"
#include "options/words.hpp"
#include "output/log_tails.hpp"
#include "platform/memory.hpp"
#include "run/standby.hpp"
#include "run/status.hpp"
#include "slurm/srun.hpp"

namespace xdist
{
namespace
{
inventory devices_for(const cell_options& options, const environment& variables)
{
    return discover_devices(with_overrides(variables, options.env));
}

/// Empty for Slurm, whose nodes are not known yet.
launch_plan plan_here(const cell_options& options, const environment& variables)
{
    return options.on_slurm() ? launch_plan() : make_plan(options, devices_for(options, variables));
}

void check_fits_group(const cell_options& options, const fleet& group)
{
    const auto& first = group.options();
    const auto refuse_if = [&](const char* name, bool differs, const std::string& has)
    {
        if (options.given.contains(name) && differs)
        {
            throw usage_error(concat(name, "= contradicts the group '", options.group, "', which has ", has,
                                     "; leave it out, or run %distributed stop ", options.group, " first"));
        }
    };
    const auto slots = group.plan().slots;
    refuse_if("nprocs", options.nprocs != slots && options.nprocs != first.nprocs, concat("nprocs=", slots));
    refuse_if("gpus", options.gpus != first.gpus, "other devices");
    refuse_if("nodes", options.nodes != first.nodes, first.nodes ? concat("nodes=", *first.nodes) : "no Slurm nodes");
    refuse_if("slurm", options.slurm != first.slurm, "other Slurm flags");
    refuse_if("env",
              lookup(options.env, "CUDA_VISIBLE_DEVICES") &&
                  lookup(options.env, "CUDA_VISIBLE_DEVICES") != lookup(first.env, "CUDA_VISIBLE_DEVICES"),
              "other devices");
    check_indices(options, slots * first.nodes.value_or(1));
}
} // namespace

session::session(std::string agent_program, clock::duration standby_life)
    : m_agent_program(std::move(agent_program)), m_standby_life(standby_life), m_temp(m_agent_program)
{
}

cell_options session::parse(std::string_view line, const expander& expand) const
{
    return resolve_options(m_defaults, parse_settings(line, expand));
}

cell_options session::check_options(std::string_view line, const expander& expand, const environment& variables) const
{
    const std::set<std::string> relevant{"nprocs", "gpus", "env", "nodes", "slurm", "timeout"};
    const auto given = parse_settings(line, expand);
    for (const auto& one : given)
    {
        if (!relevant.contains(one.name))
        {
            throw usage_error(concat("check does not take ", one.name, "=; it takes ",
                                     join({relevant.begin(), relevant.end()}, "=, "), '='));
        }
    }
    auto defaults = m_defaults;
    std::erase_if(defaults, [&](const setting& one)
                  { return !relevant.contains(one.name) || one.name == "nprocs" || one.name == "timeout"; });
    auto options = resolve_options(defaults, given);
    options.timeout = options.timeout.value_or(180);
    const bool has_gpus =
        options.gpus ? !options.gpus->empty() : options.on_slurm() || !devices_for(options, variables).gpus.empty();
    if (!has_gpus && !options.nprocs)
    {
        options.nprocs = 2;
    }
    return options;
}

std::string session::configure(std::string_view line, const expander& expand)
{
    const auto words = option_words(line);
    const bool resets = !words.empty() && words[0].text == "reset";
    const auto rest = words.size() > 1 ? line.substr(words[1].start) : "";
    const auto given = parse_settings(resets ? rest : line, expand);
    if (std::ranges::find(given, "setup", &setting::name) != given.end())
    {
        throw usage_error("setup= cannot be a default: it belongs on the one cell that is the set-up");
    }
    m_defaults = resets ? given : override_settings(m_defaults, given);
    return format_settings(m_defaults);
}

job* session::live_group(const std::string& name)
{
    const auto found = m_groups.find(name);
    if (found == m_groups.end())
    {
        return nullptr;
    }
    auto obituary = found->second->obituary();
    if (!obituary)
    {
        return found->second.get();
    }
    m_groups.erase(found);
    obituary->headline =
        concat("the group '", name, "' ended between cells, and its variables are gone: ", obituary->headline,
               ". This cell did not run; run it again to start a new group");
    throw group_lost(*obituary);
}

bool session::check(const cell_options& options, const environment& variables)
{
    if (const auto* group = live_group(options.group))
    {
        group->inspect([&](const fleet& ranks) { check_fits_group(options, ranks); });
        return true;
    }
    if (options.on_slurm())
    {
        srun_command(options, variables);
    }
    const auto slots =
        options.on_slurm() ? options.nprocs.value_or(limits::ranks_per_node) : plan_here(options, variables).slots;
    if (!options.is_sweep())
    {
        check_indices(options, slots * options.nodes.value_or(1));
    }
    return false;
}

std::shared_ptr<job> session::new_job(const cell_request& request, const launch_plan& plan, bool stand_by)
{
    const auto folder = m_temp.new_path("job", request.launch.variables);
    fs::create_directory(folder);
    return std::make_shared<job>(
        job::settings{.agent_program = m_agent_program,
                      .folder = folder,
                      .options = request.options,
                      .launch = request.launch,
                      .plan = plan,
                      .stand_by_for = stand_by ? std::optional(m_standby_life) : std::nullopt});
}

std::shared_ptr<job> session::start(cell_request request)
{
    const auto options = request.options;
    if (options.is_sweep())
    {
        check_indices(options, static_cast<int>(request.items.size()));
    }
    const auto logs =
        options.logs.empty() ? m_temp.new_path("logs", request.launch.variables) : fs::absolute(options.logs);
    if (!options.logs.empty())
    {
        // Where this fails, the next step says why.
        std::error_code ignored;
        fs::create_directories(logs, ignored);
        if (const auto problem = rank_logs(logs, 1).create_files())
        {
            throw usage_error(*problem);
        }
    }
    // Between the two calls a group can only go from live to ended, and the second call then throws.
    while (auto* group = live_group(options.group))
    {
        if (group->submit(request, logs, {}))
        {
            return m_groups.at(options.group);
        }
    }

    request.launch.fingerprint += inherited_state();
    const auto plan = plan_here(options, request.launch.variables);
    const auto prefetch = options.is_sweep() && can_stand_by(request, 2 * plan.slots, available_memory())
                              ? request.launch.imports
                              : strings();
    if (options.group.empty() && !options.on_slurm() && !request.module.empty())
    {
        auto waiting = std::exchange(m_standby, nullptr);
        if (waiting && options.standby &&
            waiting->inspect([&](const fleet& ranks) { return standby_fits(ranks, request, plan); }) &&
            waiting->submit(request, logs, prefetch))
        {
            return waiting;
        }
    }
    auto worker = new_job(request, plan, false);
    if (!worker->submit(request, logs, prefetch))
    {
        throw usage_error(worker->obituary().value_or(failure_report()).headline);
    }
    if (!options.group.empty())
    {
        m_groups[options.group] = worker;
    }
    return worker;
}

std::unique_ptr<run> session::finish(job& worker)
{
    auto cell = worker.take_run();
    const auto& request = cell->request();
    const auto plan = worker.inspect([](const fleet& ranks) { return ranks.plan(); });
    if (const auto* written = cell->logs())
    {
        m_last_logs = *written;
        m_last_noun = request.options.noun();
    }
    // A death in this cell has been reported by it. One that came just after is for the next to report.
    const bool ended_in_cell = !cell->is_finished() || cell->has_disbanded();
    if (ended_in_cell)
    {
        m_groups.erase(request.options.group);
    }
    if (request.options.group.empty() && can_stand_by(request, plan.slots, available_memory()))
    {
        try
        {
            m_standby = new_job(request, plan, true);
        }
        catch (const std::exception&)
        {
            // The next cell starts cold, and reports this problem if it is still there.
            m_standby.reset();
        }
    }
    return cell;
}

std::string session::stop(const std::string& group)
{
    strings names;
    for (const auto& [name, worker] : m_groups)
    {
        names.push_back(name);
    }
    if (!group.empty())
    {
        if (m_groups.erase(group) == 0)
        {
            throw usage_error(concat("there is no group '", group, "'",
                                     names.empty() ? "" : "; the groups are " + join(names, ", ")));
        }
        return concat("Stopped the group '", group, "'.");
    }
    strings stopped;
    for (const auto& name : names)
    {
        stopped.push_back(concat("the group '", name, "'"));
    }
    if (m_standby && !m_standby->obituary())
    {
        stopped.emplace_back("the standby ranks");
    }
    m_groups.clear();
    m_standby.reset();
    return stopped.empty() ? "Nothing was running." : concat("Stopped ", join(stopped, " and "), '.');
}

void session::close()
{
    stop("");
    m_temp.clear();
}

const rank_logs& session::last_logs()
{
    if (!m_last_logs)
    {
        throw usage_error("no distributed cell has run yet");
    }
    // On a full disk the files that could be made are still worth having.
    m_last_logs->create_files();
    return *m_last_logs;
}

fs::path session::log_folder()
{
    return last_logs().folder();
}

std::string session::logs(const strings& words)
{
    return log_tails(last_logs(), m_last_noun, words);
}

std::string session::status(const environment& variables) const
{
    std::string text;
    for (const auto& [name, worker] : m_groups)
    {
        const auto title = concat("Group '", name, "'");
        const auto obituary = worker->obituary();
        text += obituary ? concat(title, " has ended: ", obituary->headline, '\n')
                         : worker->inspect([&](const fleet& ranks) { return describe_fleet(title, ranks); });
    }
    if (m_standby && !m_standby->obituary())
    {
        text += m_standby->inspect([](const fleet& ranks) { return describe_fleet("Standby", ranks); });
    }
    if (text.empty())
    {
        text = "No groups and no standby ranks.\n";
    }
    if (!m_defaults.empty())
    {
        text += concat("Defaults: ", format_settings(m_defaults), '\n');
    }
    return text + describe_gpus(discover_devices(variables));
}
} // namespace xdist
