#pragma once

#include "options/parser.hpp"
#include "session/running_cell.hpp"
#include "session/temp_space.hpp"
#include "store/stored_job.hpp"
#include "templates/template_pool.hpp"

namespace xdist
{
/// Says that a group ended between cells. Thrown once, at the group's next cell.
class group_lost : public std::runtime_error
{
public:
    explicit group_lost(const failure_report& why)
        : std::runtime_error(why.headline), m_report(std::make_shared<failure_report>(why))
    {
    }
    const failure_report& report() const { return *m_report; }

private:
    std::shared_ptr<const failure_report> m_report;
};

/// All that one kernel keeps between cells: defaults, groups and templates. Only one thread may use a session.
class session
{
public:
    session(std::string agent_program, clock::duration template_life);

    cell_options parse(std::string_view line, const expander& expand) const;
    /// The options for `%distributed check`: of the defaults, only those that choose hardware apply.
    cell_options check_options(std::string_view line, const expander& expand, const environment& variables) const;
    /// Adds to the defaults, or after "reset" replaces them. Returns the defaults as a line.
    /// A value that was filled in is shown only where `is_own_text` finds it in the notebook's code. env= never is.
    std::string configure(std::string_view line, const expander& expand,
                          const std::function<bool(const std::string&)>& is_own_text);

    /// Throws what `start` would throw for these options, before the caller spends time on the cell's data.
    /// True if the cell joins a group that already runs.
    bool check(const cell_options& options, const environment& variables);
    /// Runs the cell on its group's job, on a new job, or with `into=` in a background job.
    std::shared_ptr<running_cell> start(cell_request request, const front_end& shown_in = {});
    /// Hands the cell to a supervisor of its own, which stores `notes` with the job.
    void start_in_background(cell_request request);
    std::shared_ptr<running_cell> attach(const stored_job& stored, const environment& variables,
                                         const front_end& shown_in);
    /// Shows and records a split cell, whose code runs in the notebook.
    std::shared_ptr<running_cell> follow(std::shared_ptr<cell_host> host, const cell_request& request,
                                         const front_end& shown_in);
    /// Takes the cell off its job. Only a cell that the user wrote becomes the one whose logs are shown.
    cell_outcome finish(running_cell& cell, bool is_users = true);
    /// Gets templates ready for a cell that is likely to come. Throws as `check` does.
    void expect(cell_request request);

    /// The `store=` of the defaults, or empty.
    std::string default_store() const;
    bool has_defaults() const { return !m_defaults.empty(); }
    bool has_group(const std::string& name) const { return m_groups.contains(name); }
    /// An empty name stops every group and template. Returns what was stopped, in words.
    std::string stop(const std::string& group);
    /// Ends every process and removes the temp folders.
    void close();
    std::string status(const environment& variables) const;
    /// An empty folder that ends with the kernel.
    fs::path new_folder(const environment& variables);
    /// The folder of the last cell that started its ranks, with a file in it for each of their streams.
    fs::path last_log_folder();
    /// The end of the last cell's logs, for every rank or for the one rank that `words` names.
    std::string logs(const strings& words);

private:
    std::shared_ptr<job> live_group(const std::string& name);
    log_folder prepare_log_folder(const cell_options& options, const environment& variables);
    const rank_logs& last_logs();
    std::shared_ptr<job> new_job(cell_request& request);
    void assign_templates(cell_request& request, const launch_plan& plan);
    template_pool::namer template_paths(const environment& variables);

    std::string m_agent_program;
    settings m_defaults;
    temp_space m_temp;
    template_pool m_templates;
    std::map<std::string, std::shared_ptr<job>> m_groups;
    std::string m_why_cold;
    std::optional<rank_logs> m_last_logs;
    std::string m_last_noun;
};
} // namespace xdist
