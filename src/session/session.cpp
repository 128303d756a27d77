#include "session/session.hpp"

#include "background/attached_job.hpp"
#include "background/cell_inside_job.hpp"
#include "errors.hpp"
#include "job/preparation.hpp"
#include "options/home.hpp"
#include "options/option_table.hpp"
#include "options/words.hpp"
#include "output/log_tails.hpp"
#include "session/status.hpp"

namespace xdist
{
namespace
{
void check_fits_group(const cell_options& options, const supervisor& group)
{
    const auto& first = group.options();
    const auto refuse_if = [&](const char* name, bool differs, const std::string& has)
    {
        if (options.given.contains(name) && differs)
        {
            throw usage_error(fmt::format(
                "{}= contradicts the group '{}', which has {}; leave it out, or run %distributed stop {} first", name,
                options.group, has, options.group));
        }
    };
    const auto slots = group.nodes().plan().slots;
    refuse_if("nprocs", options.nprocs != slots && options.nprocs != first.nprocs, fmt::format("nprocs={}", slots));
    refuse_if("gpus", options.gpus != first.gpus, "other devices");
    refuse_if("nodes", options.nodes != first.nodes,
              first.nodes ? fmt::format("nodes={}", *first.nodes) : "no other nodes");
    refuse_if("hosts", options.hosts != first.hosts, first.hosts.empty() ? "no hosts" : join(first.hosts, ","));
    refuse_if("ray", options.ray != first.ray, first.ray.empty() ? "no Ray cluster" : "ray=" + first.ray);
    refuse_if("python", options.python != first.python, "another Python");
    refuse_if("allocation", options.new_allocation != first.new_allocation, "another allocation");
    refuse_if("slurm", options.slurm != first.slurm, "other Slurm flags");
    refuse_if("env",
              lookup(options.env, "CUDA_VISIBLE_DEVICES") &&
                  lookup(options.env, "CUDA_VISIBLE_DEVICES") != lookup(first.env, "CUDA_VISIBLE_DEVICES"),
              "other devices");
    check_indices(options, slots * first.nodes.value_or(1));
}
} // namespace

session::session(std::string agent_program, clock::duration template_life)
    : m_agent_program(std::move(agent_program)), m_temp(m_agent_program), m_templates(m_agent_program, template_life)
{
}

cell_options session::parse(std::string_view line, const expander& expand) const
{
    return resolve_options(m_defaults, parse_settings(line, expand));
}

cell_options session::check_options(std::string_view line, const expander& expand, const environment& variables) const
{
    const std::set<std::string> relevant{"nprocs", "gpus",       "env",   "timeout", "nodes",
                                         "slurm",  "allocation", "hosts", "ray",     "python"};
    const auto given = parse_settings(line, expand);
    for (const auto& one : given)
    {
        if (!relevant.contains(one.name))
        {
            throw usage_error(fmt::format("check does not take {}=; it takes {}=", one.name,
                                          join({relevant.begin(), relevant.end()}, "=, ")));
        }
    }
    auto defaults = m_defaults;
    std::erase_if(defaults, [&](const setting& one)
                  { return !relevant.contains(one.name) || one.name == "nprocs" || one.name == "timeout"; });
    auto options = resolve_options(defaults, given);
    options.timeout = options.timeout.value_or(180);
    const bool has_gpus =
        options.gpus ? !options.gpus->empty() : !runs_here(options) || !devices_for(options, variables).gpus.empty();
    if (!has_gpus && !options.nprocs)
    {
        options.nprocs = 2;
    }
    return options;
}

std::string session::configure(std::string_view line, const expander& expand,
                               const std::function<bool(const std::string&)>& is_own_text)
{
    const auto words = option_words(line);
    const bool resets = !words.empty() && words[0].text == "reset";
    const auto rest = words.size() > 1 ? line.substr(words[1].start) : "";
    auto given = parse_settings(resets ? rest : line, expand);
    // The store has to stay the same one after a change of directory.
    if (const auto store = std::ranges::find(given, "store", &setting::name);
        store != given.end() && !is_none(store->value))
    {
        const job_store chosen({}, path_with_home(store->value));
        chosen.check_is_usable();
        store->value = chosen.folder();
    }
    if (std::ranges::find(given, "setup", &setting::name) != given.end())
    {
        throw usage_error("setup= cannot be a default: it belongs on the one cell that is the set-up");
    }
    for (auto& one : given)
    {
        if (one.stand_in && one.name != "env" && is_own_text(valid_utf8(one.value)))
        {
            one.stand_in.reset();
        }
        if (one.name == "background" || one.name == "into")
        {
            throw usage_error(one.name + "= cannot be a default: it names one job, and belongs on the cell");
        }
    }
    m_defaults = resets ? given : override_settings(m_defaults, given);
    return format_settings(m_defaults);
}

std::shared_ptr<job> session::live_group(const std::string& name)
{
    const auto found = m_groups.find(name);
    if (found == m_groups.end())
    {
        return nullptr;
    }
    auto why = found->second->why_ended();
    if (!why)
    {
        return found->second;
    }
    m_groups.erase(found);
    why->headline = fmt::format("the group '{}' ended between cells, and its variables are gone: {}. This cell did not "
                                "run; run it again to start a new group",
                                name, why->headline);
    throw group_lost(*why);
}

std::string session::default_store() const
{
    const auto found = std::ranges::find(m_defaults, "store", &setting::name);
    return found == m_defaults.end() || is_none(found->value) ? "" : found->value;
}

bool session::check(const cell_options& options, const environment& variables)
{
    if (!options.store.empty())
    {
        job_store(variables, options.store).check_is_usable();
    }
    if (const auto group = live_group(options.group))
    {
        group->inspect([&](const supervisor& ranks) { check_fits_group(options, ranks); });
        return true;
    }
    const auto agents = choose_launcher(options, variables);
    const auto slots =
        agents->is_remote() ? options.nprocs.value_or(limits::ranks_per_node) : plan_here(options, variables).slots;
    if (!options.is_sweep())
    {
        check_indices(options, slots * agents->node_count());
    }
    return false;
}

template_pool::namer session::template_paths(const environment& variables)
{
    return [this, variables] { return m_temp.new_path("template", variables); };
}

void session::assign_templates(cell_request& request, const launch_plan& plan)
{
    if (runs_here(request.options) && !request.module.empty())
    {
        m_why_cold = m_templates.assign(request, plan, template_paths(request.program.variables));
    }
}

std::shared_ptr<job> session::new_job(cell_request& request)
{
    const auto plan = plan_here(request.options, request.program.variables);
    assign_templates(request, plan);
    auto agents = choose_launcher(request.options, request.program.variables);
    const auto folder = m_temp.new_path("job", request.program.variables);
    const supervisor::settings wanted{.run_id =
                                          folder.parent_path().filename().string() + '-' + folder.filename().string(),
                                      .options = request.options,
                                      .program = request.program,
                                      .plan = plan};
    fs::create_directory(folder);
    return std::make_shared<job>(wanted, std::move(agents), m_agent_program, folder);
}

log_folder session::prepare_log_folder(const cell_options& options, const environment& variables)
{
    return options.logs.empty() ? log_folder{.path = m_temp.new_path("logs", variables), .claim = {}, .notice = ""}
                                : claim_users_log_folder(options.logs);
}

std::shared_ptr<running_cell> session::start(cell_request request, const front_end& shown_in)
{
    const auto options = request.options;
    if (options.is_sweep())
    {
        check_indices(options, static_cast<int>(request.items.size()));
    }
    // The first claim only checks the folder, so that a refusal starts nothing.
    const auto logs = [&] { return prepare_log_folder(options, request.program.variables); };
    if (!options.logs.empty())
    {
        logs();
    }
    if (!options.into.empty())
    {
        auto host = std::make_shared<cell_inside_job>(
            job_store(request.program.variables, options.store).open(options.into), request);
        return running_cell::follow(std::move(host), request, shown_in, logs(), clock::now());
    }
    const auto submit_to = [&](const std::shared_ptr<job>& worker)
    { return running_cell::submit(worker, request, shown_in, logs()); };
    // If the group ends between the two calls, the next `live_group` throws.
    while (const auto group = live_group(options.group))
    {
        if (auto cell = submit_to(group))
        {
            return cell;
        }
    }

    const auto worker = new_job(request);
    auto cell = submit_to(worker);
    if (!cell)
    {
        throw usage_error(worker->why_ended().value_or(failure_report()).headline);
    }
    if (!options.group.empty())
    {
        m_groups[options.group] = worker;
    }
    return cell;
}

void session::start_in_background(cell_request request)
{
    if (request.options.is_sweep())
    {
        check_indices(request.options, static_cast<int>(request.items.size()));
    }
    assign_templates(request, plan_here(request.options, request.program.variables));
    start_background_job(request, m_agent_program);
}

std::shared_ptr<running_cell> session::attach(const stored_job& stored, const environment& variables,
                                              const front_end& shown_in)
{
    const auto host = std::make_shared<attached_job>(stored);
    const auto& facts = host->follower().facts();
    cell_request request;
    request.options = host->follower().options();
    request.items = facts.items;
    return running_cell::follow(host, request, shown_in, prepare_log_folder(request.options, variables),
                                facts.started_at);
}

std::shared_ptr<running_cell> session::follow(std::shared_ptr<cell_host> host, const cell_request& request,
                                              const front_end& shown_in)
{
    return running_cell::follow(std::move(host), request, shown_in, prepare_log_folder({}, request.program.variables),
                                clock::now());
}

cell_outcome session::finish(running_cell& cell, bool is_users)
{
    auto outcome = cell.take_outcome();
    const auto& request = outcome.request;
    if (const auto& written = cell.logs(); written && is_users)
    {
        m_last_logs = written;
        m_last_noun = request.options.noun();
    }
    // This cell has reported a death that came during its run. The next cell reports a later death.
    if (outcome.has_job_ended)
    {
        m_groups.erase(request.options.group);
    }
    // A template that never delivered its rank may be stuck in an import, and would hold up the next cell too.
    const auto was_called_off = [](const task_outcome& one)
    { return one.pid == 0 && one.state == task_status::phase::stopped; };
    if (cell.worker() != nullptr && std::ranges::any_of(outcome.tasks, was_called_off))
    {
        m_templates.clear();
    }
    return outcome;
}

void session::expect(cell_request request)
{
    const auto variables = request.program.variables;
    if (const auto plan = plan_here(request.options, variables); plan.slots > 0)
    {
        m_templates.prepare(std::move(request), plan, template_paths(variables));
    }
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
            throw usage_error(fmt::format("there is no group '{}'{}", group,
                                          names.empty() ? "" : "; the groups are " + join(names, ", ")));
        }
        return fmt::format("Stopped the group '{}'.", group);
    }
    strings stopped;
    for (const auto& name : names)
    {
        stopped.push_back(fmt::format("the group '{}'", name));
    }
    m_groups.clear();
    if (m_templates.clear())
    {
        stopped.emplace_back("the templates");
    }
    return stopped.empty() ? "Nothing was running." : fmt::format("Stopped {}.", join(stopped, " and "));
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

fs::path session::new_folder(const environment& variables)
{
    auto folder = m_temp.new_path("files", variables);
    fs::create_directory(folder);
    return folder;
}

fs::path session::last_log_folder()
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
        const auto title = fmt::format("Group '{}'", name);
        const auto why = worker->why_ended();
        text += why ? fmt::format("{} has ended: {}\n", title, why->headline)
                    : worker->inspect([&](const supervisor& ranks) { return describe_job(title, ranks); });
    }
    text += m_templates.describe();
    if (text.empty())
    {
        text = "No groups and no templates.\n";
    }
    if (!m_why_cold.empty())
    {
        text += fmt::format("The last cell on fresh ranks started cold: {}.\n", m_why_cold);
    }
    if (!m_defaults.empty())
    {
        text += fmt::format("Defaults: {}\n", format_settings(m_defaults));
    }
    return text + describe_gpus(discover_devices(variables));
}
} // namespace xdist
