#include "store/stored_job.hpp"

#include <regex>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "options/option_table.hpp"
#include "platform/network.hpp"
#include "store/record.hpp"

namespace xdist
{
namespace
{
std::string text_of(const codec::json& value, int indent = -1)
{
    return value.dump(indent, ' ', false, codec::json::error_handler_t::replace);
}

std::string description_of(const job_facts& facts)
{
    const auto job = codec::json::parse(text_of(codec::json_of(facts)));
    const codec::json stored{{"format", store_format}, {"checksum", checksum_of(text_of(job))}, {"job", job}};
    return text_of(stored, 1) + '\n';
}
} // namespace

bool is_run_id(std::string_view name)
{
    const auto is_digit = [](unsigned char c) { return std::isxdigit(c) != 0; };
    return name.size() == 20 && name[8] == '-' && name[15] == '-' && std::ranges::count_if(name, is_digit) == 18;
}

bool is_file_of_run(std::string_view name)
{
    // A file that is being renamed into place has a dot before its name, and a number after.
    static const std::regex written(R"(\.?(job\.json|outcome|parcel(\.[^.]+){3})(\.\d+)?|events-\d+|saves|maps|)"
                                    "numbers|nodes|fetched|recovered|files|collected|lock|socket");
    return std::regex_match(name.begin(), name.end(), written);
}

stored_job::stored_job(std::string name, fs::path folder)
    : m_name(std::move(name)), m_shown_folder(std::move(folder)),
      m_handle(
          std::make_shared<descriptor>(::open(m_shown_folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC),
                                       "cannot open " + m_shown_folder.string()))
{
}

std::string stored_job::describe_damage(std::string_view file, std::string_view problem) const
{
    if (was_deleted())
    {
        return fmt::format("the job '{}' has been forgotten, or replaced by another of that name", m_name);
    }
    return fmt::format("the {0} '{1}' is damaged: {2}: {3}. %distributed forget {1} deletes the {0}",
                       is_background() ? "job" : "run", m_name, (m_shown_folder / file).string(), problem);
}

void stored_job::refuse_as_damaged(std::string_view file, std::string_view problem) const
{
    throw usage_error(describe_damage(file, problem));
}

job_facts stored_job::facts() const
{
    const auto is_shallow = [](int depth, codec::json::parse_event_t /*event*/, codec::json& /*value*/)
    { return depth < 8; };
    const auto stored = codec::json::parse(read_file(folder() / "job.json"), is_shallow, false);
    std::int64_t format = 0;
    if (!stored.is_object() || !codec::read_field(stored, "format", format) || format < 1)
    {
        refuse_as_damaged("job.json", "it is missing, cut short or not a job's");
    }
    if (format > store_format)
    {
        throw usage_error(fmt::format("the job '{}' was stored by a newer xeus-distributed (format {}, and this one "
                                      "reads up to {}); upgrade to open it",
                                      m_name, format, store_format));
    }
    job_facts facts;
    std::string checksum;
    if (!codec::read_field(stored, "job", facts) || !codec::read_field(stored, "checksum", checksum) ||
        checksum != checksum_of(text_of(stored["job"])))
    {
        refuse_as_damaged("job.json", "it does not match its checksum");
    }
    return facts;
}

cell_options stored_job::options() const
{
    cell_options options;
    for (const auto& [name, value] : facts().options)
    {
        const auto* found = option_named(name);
        if (found == nullptr)
        {
            refuse_as_damaged("job.json", "it has an unknown option");
        }
        found->apply(options, value);
    }
    options.background = m_name;
    return options;
}

bool stored_job::has_supervisor() const
{
    const auto path = folder() / "lock";
    const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT)
    {
        return false;
    }
    const descriptor lock(fd, fmt::format("cannot tell whether the job '{}' is running", m_name));
    if (::flock(lock.get(), LOCK_SH | LOCK_NB) != 0 && (errno == EWOULDBLOCK || is_background()))
    {
        return true;
    }
    const auto holder = read_file(lock.path());
    return !holder.empty() && holder != host_name() && clock::now() < last_seen_at() + 12 * sign_of_life_interval &&
           !has_outcome();
}

time_point stored_job::last_seen_at() const
{
    std::error_code missing;
    auto touched = fs::last_write_time(folder() / "lock", missing);
    if (missing)
    {
        // A folder that a rank made, in a run too short for its supervisor to store, has no lock.
        touched = fs::last_write_time(folder() / "job.json", missing);
        for (const auto& file : files_in(folder() / "saves"))
        {
            std::error_code gone;
            touched = file.is_regular_file(gone) ? std::max(touched, file.last_write_time(gone)) : touched;
        }
    }
    return clock::now() - (missing ? 0s : fs::file_time_type::clock::now() - touched);
}

void show_sign_of_life(const descriptor& lock)
{
    ::futimens(lock.get(), nullptr);
}

bool stored_job::was_deleted() const
{
    std::error_code gone;
    return !fs::equivalent(folder(), m_shown_folder, gone);
}

void stored_job::mark_collected() const noexcept
{
    ::mknodat(m_handle->get(), "collected", S_IFREG | 0600, 0);
}

descriptor stored_job::create(const job_facts& facts) const
{
    write_file(folder() / "lock", facts.host);
    descriptor lock(::open((folder() / "lock").c_str(), O_RDWR | O_CLOEXEC), "cannot open the job's lock");
    // A foreground run can do without locks: it then only seems lost while it runs.
    if (::flock(lock.get(), LOCK_EX) != 0 && is_background())
    {
        throw_errno("cannot lock the job's folder");
    }
    write_atomically(folder() / "job.json", description_of(facts));
    return lock;
}

void stored_job::describe(const job_facts& facts) const
{
    if (!fs::exists(folder() / "job.json"))
    {
        write_atomically(folder() / "job.json", description_of(facts));
    }
}

strings stored_job::words_in(const std::string& list) const
{
    auto words = split(read_file(folder() / list), '\n');
    std::erase(words, "");
    return words;
}

void stored_job::add_word(const std::string& list, const std::string& word) const noexcept
{
    try
    {
        append_file(folder() / list, word + '\n');
    }
    catch (const std::exception&)
    {
        return;
    }
}

void stored_job::save_outcome(std::string_view records) const
{
    write_atomically(folder() / "outcome", records);
    ::fsync(m_handle->get());
}
} // namespace xdist
