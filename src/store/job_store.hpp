#pragma once

#include "platform/environment.hpp"
#include "store/stored_job.hpp"

namespace xdist
{
/// One user's background jobs, each in a folder of its name. Every error is `usage_error` or `std::system_error`.
class job_store
{
public:
    struct new_job
    {
        stored_job job;
        descriptor lock;
        /// The new name of the earlier job with the same name, if that job was kept.
        std::string earlier_moved_to;
    };

    /// Creates nothing on the disk.
    explicit job_store(const environment& variables);

    strings names() const;
    std::optional<stored_job> find(const std::string& name) const;
    /// The error for a missing job suggests the nearest name.
    stored_job open(const std::string& name) const;

    /// Throws unless a new job may have the name: an earlier job of that name must have ended.
    void check_is_free(const std::string& name) const;
    /// The job appears whole or not at all. `prepare` adds to the job's folder before anyone can see the job.
    new_job create(const std::string& name, const job_facts& facts,
                   const std::function<void(const stored_job&)>& prepare) const;
    /// Throws if the job is running.
    void remove(const std::string& name) const;

private:
    bool exists() const;
    descriptor lock_for_changes() const;
    std::string make_way(const std::string& name) const;
    void discard(const std::string& name) const;

    fs::path m_folder;
};
} // namespace xdist
