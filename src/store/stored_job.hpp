#pragma once

#include "platform/descriptor.hpp"
#include "platform/files.hpp"
#include "store/stored_outcome.hpp"

namespace xdist
{
/// Raise this number whenever a stored file changes, and go on reading the earlier formats.
inline constexpr int store_format = 3;

/// What is known of a run from its start on.
struct job_facts
{
    std::string host;
    time_point started_at;
    /// Only the options that a reader needs, as names and values. Others, such as env=, may hold secrets.
    std::vector<std::pair<std::string, std::string>> options;
    strings items;
    /// The GPUs of `host` that the job uses, each by its UUID if that is known.
    strings gpus;
    /// The notes come from the notebook, and only a notebook reads them.
    std::string notes;
    XDIST_FIELDS(host, started_at, options, items, gpus, notes)
};

/// Whether the name has the form that foreground cells' runs get, such as 20261230-041233-3fa9.
bool is_run_id(std::string_view name);

/// The folder of one run or background job. The object keeps to the same job even if another job takes the name.
class stored_job
{
public:
    stored_job(std::string name, fs::path folder);

    const std::string& name() const { return m_name; }
    /// `folder` is for system calls, and `shown_folder` is for messages.
    fs::path folder() const { return m_handle->path(); }
    const fs::path& shown_folder() const { return m_shown_folder; }
    fs::path socket() const { return folder() / "socket"; }

    /// Throws `usage_error` if the facts are damaged, or in a newer format.
    job_facts facts() const;
    cell_options options() const;
    /// Whether the job's supervisor lives. No pid is stored, so none can go stale.
    bool has_supervisor() const;
    bool has_outcome() const { return fs::exists(folder() / "outcome"); }
    bool is_running() const { return has_supervisor() && !has_outcome(); }
    shared_bytes outcome() const { return shared_bytes(read_file(folder() / "outcome")); }
    bool was_deleted() const;
    /// When the job's supervisor last showed a sign of life.
    time_point last_seen_at() const;
    std::string describe_damage(std::string_view file, std::string_view problem) const;

    /// Whether all that the run left is also in another store, or in formats 1 and 2, has been bound.
    bool was_collected() const { return fs::exists(folder() / "collected"); }
    /// If the disk refuses the mark, the results stay protected, which does no harm.
    void mark_collected() const noexcept;

    /// Short lists of words beside the run's other files, such as "numbers". docs/runs.md has them all.
    strings words_in(const std::string& list) const;
    /// Where the disk refuses, the word is left out.
    void add_word(const std::string& list, const std::string& word) const noexcept;
    /// False for the folder of a cell that ran in the foreground.
    bool is_background() const { return !is_run_id(m_name); }

    /// Describes the run, for a rank that has to make its folder. It leaves an existing description alone.
    void describe(const job_facts& facts) const;
    /// The methods below are for the supervisor, which counts as alive while the descriptor from `create` is open.
    descriptor create(const job_facts& facts) const;
    void save_outcome(std::string_view records) const;

private:
    [[noreturn]] void refuse_as_damaged(std::string_view file, std::string_view problem) const;

    std::string m_name;
    fs::path m_shown_folder;
    std::shared_ptr<const descriptor> m_handle;
};

/// Whether a file or folder of that name, in a run's folder, is one that runs write.
bool is_file_of_run(std::string_view name);

/// Touches the lock, for machines that share the folder but not its locks. Call at least every `sign_of_life_interval`.
void show_sign_of_life(const descriptor& lock);
inline constexpr auto sign_of_life_interval = 10s;
} // namespace xdist
