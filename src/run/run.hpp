#pragma once

#include "output/console.hpp"
#include "output/screen.hpp"
#include "plan/launch_plan.hpp"
#include "run/crew.hpp"
#include "run/prompt_queue.hpp"
#include "run/stall_watch.hpp"
#include "run/verdict.hpp"

namespace xdist
{
/// One cell from launch to verdict. It does no I/O but its logs and reads no clock: the job feeds it
/// what the agents say and the time, and the kernel takes its events.
class run
{
public:
    run(cell_request request, crew& processes, fs::path log_folder, time_point now);

    /// The nodes are there, so the number of ranks is known. Throws `usage_error` if an option names one too many.
    void launch(const launch_plan& plan, const strings& hosts, time_point now);
    void on_spawned(int process, pid_t pid);
    void on_output(int process, std::size_t stream, std::string_view bytes, time_point now);
    void on_report(int process, const json& report, time_point now);
    /// Null results come with the reason.
    void on_results(int process, std::shared_ptr<mapping> results, const std::string& problem, time_point now);
    void on_exit(int process, const failure& ending, time_point now);
    void on_sample(int process, std::uint64_t memory, std::uint64_t gpu_memory);
    /// `lost` is empty if all went as asked. `remarks` are srun's, which explain a killed rank.
    void on_disbanded(const std::string& lost, const std::string& remarks, time_point now);
    void set_waiting(std::string what) { m_waiting = std::move(what); }
    void notice(const std::string& text);
    /// Call after any of the above, and by `next_tick`.
    void tick(time_point now);
    time_point next_tick(time_point now) const;

    void interrupt(time_point now);
    /// No text: the front end takes no input.
    void answer(int index, const std::optional<std::string>& text, time_point now);
    bool has_events(time_point now) const;
    std::vector<cell_event> take_events(time_point now);

    bool has_disbanded() const { return m_disbanding; }
    bool is_asking(int index) const { return m_members.at(static_cast<std::size_t>(index)).is_active(); }
    bool is_stopping() const { return m_stop.has_value(); }
    bool is_launched() const { return m_console.has_value(); }
    bool has_member(int process) const { return m_by_process.contains(process); }
    bool is_backed_up() const { return m_console && m_console->is_full(); }
    bool is_finished() const { return m_verdict.has_value(); }
    const std::optional<verdict>& result() const { return m_verdict; }
    const std::vector<member>& members() const { return m_members; }
    const cell_request& request() const { return m_request; }
    /// Null before the launch.
    const rank_logs* logs() const { return m_console ? &m_console->logs() : nullptr; }

private:
    bool is_group() const { return !m_request.options.group.empty(); }
    console& output();
    member* member_of(int process);
    std::vector<int> processes_where(const std::function<bool(const member&)>& wanted) const;
    void assign(member& one, int slot, bool more, time_point now);
    void start_trial(int slot, time_point now);
    void on_finished_cell(member& one, const json& report, time_point now);
    void end_finished(member& one, time_point now);
    void on_save(member& one, const json& report, time_point now);
    bool owes_results(const member& one) const;
    void fail(member& one, failure fault, time_point now);
    void end(member& one, member::phase how, time_point now);

    void stop(stop_reason reason, time_point now);
    void carry_out(stop_action action);
    bool is_spared(const member& one, time_point now) const;
    void end_those_due(time_point now);
    void take_next_step(member& one, time_point now);
    void show_failure_early(time_point now);
    std::string describe_stop(time_point now) const;
    void release_finished(time_point now);
    void watch_for_stalls(time_point now);
    void settle(time_point now);
    void disband();
    void conclude(const std::string& lost, const std::string& remarks, time_point now);

    panel panel_state(time_point now) const;
    void refresh_panel(time_point now);
    void show_values(time_point now);

    cell_request m_request;
    crew& m_crew;
    fs::path m_log_folder;
    launch_plan m_plan;
    strings m_hosts;
    std::vector<member> m_members;
    std::map<int, std::size_t> m_by_process;
    std::size_t m_next_trial = 0;
    int m_failures = 0;
    std::set<std::string> m_notices;

    time_point m_started_at;
    time_point m_timeout_at = never;
    std::optional<stop_plan> m_stop;
    /// The harshest step that the stop has reached. A member that is spared gets it later.
    stop_action m_reached = stop_action::interrupt;
    bool m_has_severed = false;
    bool m_has_shown_failure = false;
    bool m_interrupted = false;
    bool m_disbanding = false;
    std::optional<verdict> m_verdict;

    std::optional<console> m_console;
    screen m_screen{m_request.notices};
    prompt_queue m_prompts;
    stall_watch m_stalls;
    std::string m_waiting;
    cell_event m_panel{.what = cell_event::kind::live, .text = "", .detail = ""};
    bool m_panel_changed = false;
    time_point m_panel_at;
    time_point m_sample_at;
    time_point m_positions_at;
    time_point m_batch_at;
};
} // namespace xdist
