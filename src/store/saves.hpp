// What ranks write into their run's folder by themselves. docs/runs.md has the format.
#pragma once

#include <set>

#include "store/stored_job.hpp"

namespace xdist
{
/// One rank's save. It exists from the moment that this record does.
struct stored_save
{
    /// "failed", "finished", "autosave", "replaced" or "results".
    std::string reason;
    int attempt = 0;
    /// As in events: the rank or a sweep's trial, and the rank within that trial.
    int task = 0;
    int member = 0;
    /// How many ranks trained together.
    int ranks = 1;
    /// Counts the run's autosaves. It is 0 for any other save.
    int round = 0;
    /// The optimizer steps made, or 0.
    std::int64_t step = 0;
    /// How long the cell had run.
    std::int64_t milliseconds = 0;
    time_point at;
    std::string host;
    /// Whether an option named any of the values.
    bool is_asked = false;
    /// Whether the other ranks' saves of the same step hold parts of the values.
    bool is_sharded = false;
    /// Whether an optimizer may have changed only some of its parameters.
    bool is_mid_step = false;
    strings names;
    /// The blob that says how the others make up the values. Only Python reads it.
    std::string index;
    XDIST_MESSAGE("save", reason, attempt, task, member, ranks, round, step, milliseconds, at, host, is_asked,
                  is_sharded, is_mid_step, names, index)

    /// These two are not stored. `damage` is empty unless the record cannot be read.
    std::string file;
    std::string damage;
};

/// The saves of one run. It creates nothing.
class save_folder
{
public:
    explicit save_folder(stored_job run) : m_run(std::move(run)) {}

    std::vector<stored_save> list() const;
    /// Throws `usage_error` if the save is damaged.
    strings blobs_of(const stored_save& save) const;
    std::shared_ptr<mapping> load(const std::string& blob) const;
    fs::path path_of(const std::string& blob) const { return blobs() / blob; }
    /// Whether some rank has begun a save, or has said that it is about to.
    bool is_being_written() const;
    std::uintmax_t size() const;

    /// Deletes the saves, and every blob that no other save needs.
    void drop(const std::vector<stored_save>& unwanted) const;

private:
    friend class save_writer;

    fs::path folder() const { return m_run.folder() / "saves"; }
    fs::path blobs() const { return folder() / "blobs"; }
    void drop_unused_blobs() const;

    stored_job m_run;
};

/// Writes one save. While a writer exists, no blob of the run is deleted and readers know to wait.
class save_writer
{
public:
    /// Throws `std::system_error`, as all of its methods do.
    explicit save_writer(stored_job run);
    save_writer(const save_writer&) = delete;
    save_writer& operator=(const save_writer&) = delete;
    ~save_writer() { close(); }

    std::string put(std::string_view bytes, const std::function<void()>& still_working);
    /// The save exists afterwards, also after a power cut. Returns the name of its file.
    std::string commit(const stored_save& save, const std::function<void()>& still_working);
    /// Deletes what was put and not committed, unless another rank is writing.
    void close() noexcept;

private:
    save_folder m_saves;
    descriptor m_lock;
    std::set<std::string> m_blobs;
};
} // namespace xdist
