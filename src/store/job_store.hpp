#pragma once

#include "platform/environment.hpp"
#include "store/stored_job.hpp"

namespace xdist
{
/// One user's runs and jobs, each in a folder of its name. Every error is `usage_error` or `std::system_error`.
class job_store
{
public:
    struct new_job
    {
        stored_job job;
        descriptor lock;
        /// The new name of the earlier job with the same name, if there was one.
        std::string earlier_moved_to;
    };

    /// Creates nothing. `folder` is that of `store=`, and is empty for the default.
    explicit job_store(const environment& variables, const std::string& folder = "");

    const fs::path& folder() const { return m_folder; }
    /// Throws if the folder holds other things than runs, or cannot be made.
    void check_is_usable() const;
    /// The bytes that the store's disk still takes, and its whole size.
    fs::space_info space() const;

    /// That of `store_limit=`, which the budget takes in place of its own.
    std::optional<std::uintmax_t> limit() const { return m_limit; }
    void set_limit(std::optional<std::uintmax_t> limit) { m_limit = limit; }

    strings names() const { return list(true); }
    /// Only those of background jobs. This stays quick beside thousands of other runs.
    strings job_names() const { return list(false); }
    std::optional<stored_job> find(const std::string& name) const;
    /// The error for a missing job suggests the nearest name.
    stored_job open(const std::string& name) const;

    /// Throws unless a new job may have the name: an earlier job of that name must have ended.
    void check_is_free(const std::string& name) const;
    /// The job appears whole or not at all. `prepare` adds to the job's folder before anyone can see the job.
    new_job create(const std::string& name, const job_facts& facts,
                   const std::function<void(const stored_job&)>& prepare) const;
    /// The folder of the run whose notes hold `id`. It is the job `name` if that is here, and else one called `id`,
    /// which is made if need be. Ranks and the kernel may all ask at once.
    stored_job folder_of_run(const std::string& name, const std::string& id, const job_facts& facts) const;
    /// Throws if the job is running.
    void remove(const std::string& name) const;

private:
    strings list(bool with_foreground) const;
    bool exists() const;
    void create_folder() const;
    descriptor lock_for_changes() const;
    std::string make_way(const std::string& name) const;
    void discard(const std::string& name) const;

    fs::path m_folder;
    bool m_is_default;
    std::optional<std::uintmax_t> m_limit;
};
} // namespace xdist
