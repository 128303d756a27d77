// The entries in a run's folder, and their blobs. docs/runs.md has the format.
#pragma once

#include <set>

#include "catalogue/catalogue.hpp"
#include "store/presence.hpp"
#include "store/stored_job.hpp"

namespace xdist
{
/// The stored entries of one run. Reading creates nothing.
class save_folder
{
public:
    explicit save_folder(stored_job run) : m_run(std::move(run)) {}

    /// Everything that the run has left here, in any format, with what has been bound of it.
    entries list() const;
    /// Throws `usage_error` if the entry is damaged, as the next two do.
    strings blobs_of(const std::string& file) const;
    std::shared_ptr<mapping> load(const std::string& blob) const;
    /// The parcel of an entry that is stored in one piece, by the entry's `file`.
    std::shared_ptr<mapping> load_parcel(const std::string& file) const;
    fs::path path_of(const std::string& blob) const { return blobs() / blob; }
    /// Whether some rank has begun a save, or has said that it is about to.
    bool is_being_written() const;
    /// The bytes of those entries' blobs, each counted once.
    std::uintmax_t size_of(const entries& counted) const;

    /// Stores what a rank handed over in memory, and returns the entry's `file`. Throws `std::system_error`.
    std::string store(entry described, const mapping& parcel) const;
    /// Notes which names a notebook has bound, by the id of the entry. If the disk refuses, the entries stay protected.
    void note_bound(const std::map<std::string, strings>& names) const;
    /// Deletes the entries, and every blob that no other entry needs.
    void drop(const entries& unwanted) const;

private:
    friend class save_writer;

    fs::path folder() const { return m_run.folder() / "saves"; }
    fs::path blobs() const { return folder() / "blobs"; }
    fs::path at_work() const { return folder() / "at_work"; }
    entries read_records() const;
    void drop_unused_blobs() const;

    stored_job m_run;
};

/// Writes one entry. While a writer exists, no blob of the run is deleted and readers know to wait.
class save_writer
{
public:
    /// Throws `std::system_error`, as all of its methods do.
    explicit save_writer(stored_job run);
    save_writer(const save_writer&) = delete;
    save_writer& operator=(const save_writer&) = delete;
    ~save_writer() { close(); }

    std::string put(std::string_view bytes, const std::function<void()>& still_working);
    /// The entry exists afterwards, also after a power cut. Returns the name of its file.
    std::string commit(const entry& described, const std::function<void()>& still_working);
    /// Deletes what was put and not committed, unless another rank is writing.
    void close() noexcept;

private:
    save_folder m_saves;
    std::unique_ptr<presence> m_presence;
    std::set<std::string> m_blobs;
};
} // namespace xdist
