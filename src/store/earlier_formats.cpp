#include "store/earlier_formats.hpp"

#include <charconv>

#include "store/record.hpp"

namespace xdist
{
namespace
{
struct save_of_format_2
{
    std::string reason;
    int attempt = 0;
    int task = 0;
    int member = 0;
    int ranks = 1;
    int round = 0;
    std::int64_t step = 0;
    std::int64_t milliseconds = 0;
    time_point at;
    bool is_asked = false;
    bool is_sharded = false;
    bool is_mid_step = false;
    strings names;
    std::string index;
    XDIST_MESSAGE("save", reason, attempt, task, member, ranks, round, step, milliseconds, at, is_asked, is_sharded,
                  is_mid_step, names, index)
};

/// The options of a run whose description is damaged count as empty, since its saves may still be whole.
cell_options options_or_none(const stored_job& run)
{
    cell_options options;
    ignoring_errors([&] { options = run.options(); });
    return options;
}

entry::kind kind_named(const std::string& reason)
{
    using enum entry::kind;
    static const std::map<std::string, entry::kind> kinds{
        {"results", results}, {"finished", unpulled}, {"autosave", autosave}, {"replaced", replaced}};
    return kinds.contains(reason) ? kinds.at(reason) : cut_short;
}
} // namespace

std::optional<entry> entry_of_format_2(const raw_message& record, const stored_job& run)
{
    if (!contains(record.header, R"("type":"save")"))
    {
        return std::nullopt;
    }
    const auto old = std::get<save_of_format_2>(codec::decode<std::variant<save_of_format_2>>(record));
    const auto options = options_or_none(run);
    entry saved;
    saved.what = kind_named(old.reason);
    saved.index = old.index;
    saved.attempt = old.attempt;
    saved.task = old.task;
    saved.member = old.member;
    saved.is_of_trial = options.is_sweep();
    saved.ranks = old.ranks;
    saved.round = old.round;
    saved.step = old.step;
    saved.milliseconds = old.milliseconds;
    saved.at = old.at;
    saved.names = old.names;
    saved.asked = old.is_asked ? old.names : strings();
    saved.gathered = options.is_sweep() ? old.names : options.gather;
    saved.trained = old.step > 0 ? old.names : strings();
    saved.is_sharded = old.is_sharded;
    saved.is_mid_step = old.is_mid_step;
    return saved;
}

void add_parcel_files(entries& found, const stored_job& run)
{
    constexpr std::string_view earlier = "earlier-";
    std::optional<cell_options> options;
    int last_attempt = 0;
    std::int64_t last_step = 0;
    for (const auto& saved : found)
    {
        last_attempt = std::max(last_attempt, saved.attempt);
        last_step = std::max(last_step, saved.step);
    }
    for (const auto& file : files_in(run.folder()))
    {
        // The name is such as parcel.earlier-3.saved0.CHECKSUM, and only tells the last attempt from earlier ones.
        const auto words = split(file.path().filename().string(), '.');
        if (words.size() != 4 || words[0] != "parcel")
        {
            continue;
        }
        if (!options)
        {
            options = options_or_none(run);
        }
        const bool is_earlier = words[1].starts_with(earlier);
        const auto task = std::string_view(words[1]).substr(is_earlier ? earlier.size() : 0);
        auto& saved = found.emplace_back();
        saved.id = saved.file = file.path().filename();
        saved.what = kind_named(words[2]);
        saved.where = entry::place::own_file;
        saved.attempt = is_earlier ? -1 : last_attempt;
        std::from_chars(task.begin(), task.end(), saved.task);
        saved.is_of_trial = options->is_sweep();
        // Results come after every save of their run.
        saved.step = saved.what == entry::kind::results ? last_step : 0;
        saved.names = options->pull;
        std::ranges::copy(options->gather, std::back_inserter(saved.names));
        saved.asked = saved.names;
        saved.gathered = options->gather;
    }
}

std::shared_ptr<mapping> load_parcel_file(const stored_job& run, const std::string& file)
{
    std::error_code missing;
    if (fs::file_size(run.folder() / file, missing) == 0 || missing)
    {
        throw usage_error(run.describe_damage(file, missing ? missing.message() : "it is empty"));
    }
    auto parcel = map_stored_file(run.folder() / file);
    if (!file.ends_with('.' + checksum_of(parcel->view())))
    {
        throw usage_error(run.describe_damage(file, "it does not match its checksum"));
    }
    return parcel;
}
} // namespace xdist
