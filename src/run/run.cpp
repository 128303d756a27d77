// What a run does with the news of its processes. run_stop.cpp ends it, and run_view.cpp shows it.
#include "run/run.hpp"

#include <csignal>

#include "text/utf8.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t stack_stream = 2;

time_point deadline_of(const cell_options& options, time_point now)
{
    return options.timeout ? now + duration_of(*options.timeout) : never;
}

void count_from_start(std::optional<std::vector<int>>& indices, int count)
{
    if (indices)
    {
        std::ranges::transform(*indices, indices->begin(), [&](int index) { return (index + count) % count; });
    }
}

void keep_end(std::string& kept, std::string_view bytes, std::size_t most)
{
    kept += bytes.substr(bytes.size() - std::min(bytes.size(), most));
    kept.erase(0, kept.size() - std::min(kept.size(), most));
}
} // namespace

run::run(cell_request request, crew& processes, fs::path log_folder, time_point now)
    : m_request(std::move(request)), m_crew(processes), m_log_folder(std::move(log_folder)), m_started_at(now),
      m_panel_at(now + 200ms), m_sample_at(now + 1500ms), m_positions_at(now + stall_watch::ask_every)
{
    // Time in Slurm's queue does not count.
    if (!m_request.options.on_slurm())
    {
        m_timeout_at = deadline_of(m_request.options, now);
    }
}

void run::launch(const launch_plan& plan, const strings& hosts, time_point now)
{
    const auto& options = m_request.options;
    const auto count =
        options.is_sweep() ? m_request.items.size() : static_cast<std::size_t>(plan.slots) * hosts.size();
    check_indices(options, static_cast<int>(count));
    count_from_start(m_request.options.ranks, static_cast<int>(count));
    count_from_start(m_request.options.show, static_cast<int>(count));
    m_console.emplace(options, static_cast<int>(count), m_log_folder, now);
    m_plan = plan;
    m_hosts = hosts;
    m_waiting.clear();
    if (options.on_slurm())
    {
        m_timeout_at = deadline_of(options, now);
    }
    m_members.resize(count);
    for (std::size_t index = 0; index < count; ++index)
    {
        m_members[index].index = static_cast<int>(index);
    }

    if (options.is_sweep())
    {
        for (int slot = 0; slot < plan.slots; ++slot)
        {
            start_trial(slot, now);
        }
        return;
    }
    for (auto& one : m_members)
    {
        one.selected = !options.ranks || std::ranges::find(*options.ranks, one.index) != options.ranks->end();
        assign(one, one.index, false, now);
    }
    for (const bool selected : {true, false})
    {
        m_crew.begin(processes_where([&](const member& one) { return one.selected == selected; }), m_request,
                     {{"selected", selected}});
    }
}

void run::assign(member& one, int slot, bool more, time_point now)
{
    one.slot = slot;
    one.process = m_crew.process_for(slot, more);
    one.state = member::phase::starting;
    one.started_at = now;
    one.device = m_plan.device_of(slot % m_plan.slots);
    if (m_request.options.on_slurm())
    {
        one.device = concat(m_hosts.at(static_cast<std::size_t>(slot / m_plan.slots)), ' ', one.device);
    }
    m_by_process[one.process] = static_cast<std::size_t>(one.index);
}

void run::start_trial(int slot, time_point now)
{
    if (m_stop || m_next_trial == m_members.size())
    {
        return;
    }
    auto& trial = m_members[m_next_trial++];
    assign(trial, slot, m_next_trial < m_members.size(), now);
    m_crew.begin({trial.process}, m_request, {{"selected", true}, {"trial", trial.index}});
}

console& run::output()
{
    if (!m_console)
    {
        throw std::logic_error("a run has no output before its launch");
    }
    return *m_console;
}

member* run::member_of(int process)
{
    const auto found = m_by_process.find(process);
    return found == m_by_process.end() ? nullptr : &m_members[found->second];
}

std::vector<int> run::processes_where(const std::function<bool(const member&)>& wanted) const
{
    std::vector<int> processes;
    for (const auto& [process, index] : m_by_process)
    {
        if (wanted(m_members[index]))
        {
            processes.push_back(process);
        }
    }
    return processes;
}

void run::on_spawned(int process, pid_t pid)
{
    if (auto* one = member_of(process))
    {
        one->pid = pid;
    }
}

void run::on_sample(int process, std::uint64_t memory, std::uint64_t gpu_memory)
{
    if (auto* one = member_of(process))
    {
        one->memory = memory;
        one->gpu_memory = gpu_memory;
    }
}

void run::on_output(int process, std::size_t stream, std::string_view bytes, time_point now)
{
    auto* one = member_of(process);
    if (one == nullptr)
    {
        return;
    }
    if (stream == stack_stream)
    {
        keep_end(one->stack_dump, bytes, 64 * limits::kib);
        return;
    }
    // Native libraries explain a crash on stderr, not in a traceback.
    if (stream == 1)
    {
        keep_end(one->last_errors, bytes, 8 * limits::kib);
    }
    output().write(one->index, stream, bytes, now);
}

void run::on_report(int process, const json& report, time_point now)
{
    auto* one = member_of(process);
    if (one == nullptr)
    {
        return;
    }
    const auto type = report.at("type").get<std::string>();
    if (type == "started")
    {
        one->state = member::phase::running;
        // It could not be interrupted while it was starting.
        if (one->asked_to_stop)
        {
            m_crew.signal({process}, SIGINT);
            m_crew.tell({process}, {{"type", "stopping"}});
        }
    }
    else if (type == "error")
    {
        failure fault{.summary = report.at("summary"),
                      .traceback = report.at("traceback"),
                      .signature = report.at("signature"),
                      .exit_code = report.at("exit_code").get<int>()};
        if (one->asked_to_stop)
        {
            end(*one, member::phase::stopped, now);
        }
        else
        {
            fail(*one, std::move(fault), now);
        }
    }
    else if (type == "finished")
    {
        on_finished_cell(*one, report, now);
    }
    else if (type == "handling" && !one->reported)
    {
        one->is_handling = report.at("now");
        one->waits_for_peer = report.at("waits");
    }
    else if (type == "saving" || type == "saved")
    {
        on_save(*one, report, now);
    }
    else if (type == "display" && output().shows(one->index))
    {
        output().display(one->index, output().label(one->index), report.at("bundle"), report.at("updates"), now);
    }
    else if (type == "clear" && m_request.can_clear && output().shows(one->index))
    {
        output().clear(one->index);
    }
    else if (type == "notice")
    {
        notice(report.at("text"));
    }
    else if (type == "position")
    {
        m_stalls.record(one->index, report, now);
    }
    else if (type == "input")
    {
        output().flush(one->index);
        m_prompts.add({.what = cell_event::kind::prompt,
                       .text = output().label(one->index) + report.at("prompt").get<std::string>(),
                       .detail = report.at("password").get<bool>() ? "password" : "",
                       .member = one->index});
    }
}

void run::on_finished_cell(member& one, const json& report, time_point now)
{
    one.reported = true;
    one.notes = report.at("notes");
    one.lingers = report.at("lingers");
    one.sever_at = now + 1s;
    one.is_handling = false;
    if (!one.is_active())
    {
        return;
    }
    one.value = report.at("value");
    const auto results = report.at("results").get<std::string>();
    if (results.empty())
    {
        end_finished(one, now);
        return;
    }
    one.awaits_results = true;
    m_crew.fetch(one.process, results);
}

void run::end_finished(member& one, time_point now)
{
    // A rank that reaches the end of the cell after a Stop has succeeded. After a peer's failure nobody has.
    const bool fell_with_peer = one.asked_to_stop && !(m_stop && m_stop->is_by_user());
    end(one, fell_with_peer ? member::phase::stopped : member::phase::done, now);
}

void run::on_save(member& one, const json& report, time_point now)
{
    one.is_saving = report.at("type") == "saving";
    one.spared_until = one.is_saving ? now + stop_plan::silence_while_saving : now;
    if (const auto path = report.value("path", ""); !path.empty())
    {
        ++one.saves_awaited;
        m_crew.fetch(one.process, path);
    }
}

void run::on_results(int process, std::shared_ptr<mapping> results, const std::string& problem, time_point now)
{
    auto* one = member_of(process);
    // A rank's saves are fetched in order, and before its results.
    if (one != nullptr && one->saves_awaited > 0)
    {
        --one->saves_awaited;
        if (results)
        {
            one->saves.push_back(std::move(results));
        }
        else
        {
            notice(concat("what ", name_ranks(m_request.options.noun(), {one->index}), " saved is lost: ", problem));
        }
        return;
    }
    if (one == nullptr || !std::exchange(one->awaits_results, false))
    {
        return;
    }
    one->results = std::move(results);
    if (one->results)
    {
        end_finished(*one, now);
        return;
    }
    failure fault;
    fault.summary = "its results could not be brought back: " + problem;
    fail(*one, fault, now);
}

void run::on_exit(int process, const failure& ending, time_point now)
{
    auto* one = member_of(process);
    if (one == nullptr)
    {
        return;
    }
    one->exited = true;
    one->awaits_results = one->is_saving = one->is_handling = false;
    one->saves_awaited = 0;
    const bool is_clean = ending.summary.empty() && ending.signal == 0 && ending.exit_code == 0;
    const bool by_our_hand =
        one->asked_to_stop &&
        (ending.signal == 0 || ending.signal == SIGTERM || ending.signal == SIGKILL || ending.signal == SIGINT) &&
        !ending.out_of_memory;
    const bool was_expected = !one->is_active() && (!is_group() || one->state == member::phase::failed);
    if (by_our_hand || was_expected)
    {
        end(*one, member::phase::stopped, now);
    }
    else if (is_clean && !is_group() && owes_results(*one))
    {
        auto fault = ending;
        fault.summary = "it exited before handing over its results, as os._exit() does; use sys.exit()";
        fail(*one, fault, now);
    }
    else if (is_clean && !is_group())
    {
        end(*one, member::phase::done, now);
    }
    else
    {
        one->state = member::phase::running;
        fail(*one, ending, now);
    }
    output().flush(one->index);
    if (m_request.options.is_sweep())
    {
        m_by_process.erase(process);
        start_trial(one->slot, now);
    }
}

bool run::owes_results(const member& one) const
{
    return !m_request.options.gather.empty() || (!m_request.options.pull.empty() && one.index == 0);
}

void run::fail(member& one, failure fault, time_point now)
{
    if (!one.is_active())
    {
        return;
    }
    one.fault = std::move(fault);
    one.fault.order = ++m_failures;
    end(one, member::phase::failed, now);
    if (!m_request.options.is_sweep())
    {
        stop(one.fault.is_lost_peer() ? stop_reason::lost_peer : stop_reason::failure, now);
    }
}

void run::end(member& one, member::phase how, time_point now)
{
    if (!one.is_active())
    {
        return;
    }
    one.state = how;
    one.ended_at = now;
    m_prompts.drop(one.index);
}

void run::answer(int index, const std::optional<std::string>& text, time_point now)
{
    if (is_finished())
    {
        return;
    }
    m_prompts.answered(index, now);
    m_crew.tell({m_members.at(static_cast<std::size_t>(index)).process},
                {{"type", "answer"}, {"text", text ? json(*text) : json()}});
}

void run::watch_for_stalls(time_point now)
{
    if (now < m_positions_at || m_request.options.is_sweep() || m_members.size() < 2 || m_stop)
    {
        return;
    }
    m_positions_at = now + stall_watch::ask_every;
    if (const auto stall = m_stalls.check(m_members, *m_request.sources, now))
    {
        output().notice(*stall);
    }
    m_crew.tell(processes_where([](const member& one) { return one.state == member::phase::running; }),
                {{"type", "where"}});
}

void run::tick(time_point now)
{
    if (is_finished())
    {
        return;
    }
    if (now >= m_timeout_at)
    {
        m_timeout_at = never;
        stop(stop_reason::timeout, now);
    }
    while (const auto action = m_stop ? m_stop->take_due(now) : std::nullopt)
    {
        carry_out(*action);
    }
    if (is_launched())
    {
        output().tick(now);
        end_those_due(now);
        watch_for_stalls(now);
        release_finished(now);
        settle(now);
    }
    if (m_stop && m_stop->gives_up(now))
    {
        disband();
    }
    refresh_panel(now);
}

time_point run::next_tick(time_point now) const
{
    const auto batch = m_batch_at > now ? m_batch_at : never;
    return is_finished() ? never : std::min({m_timeout_at, m_stop ? m_stop->next_due() : never, m_panel_at, batch});
}
} // namespace xdist
