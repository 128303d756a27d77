#include "store/run_recorder.hpp"

#include "store/facts.hpp"
#include "store/saves.hpp"

namespace xdist
{
namespace
{
constexpr auto long_run = 10s;
constexpr std::size_t most_held = 8 * limits::mib;

std::size_t size_of(const event::any& what)
{
    const overloaded measure{[](const event::output& one) { return one.bytes.size(); }, [](const event::display& one)
                             { return one.bundle.size(); }, [](const auto& /*small*/) { return std::size_t(); }};
    return std::visit(measure, what);
}
} // namespace

void save_ending(const stored_job& run, cell_outcome outcome, std::uint64_t events)
{
    outcome.results = {};
    run.save_outcome(to_records(ending_of(outcome, clock::now(), events), outcome, {}));
}

run_recorder::run_recorder(event_log& events, const cell_request& request)
    : m_events(events), m_cursor(events), m_id(request.run_id), m_facts(facts_of(request, {})),
      m_is_remote(request.options.nodes.has_value() || !request.needs.command.empty()),
      m_resumes(request.options.resume)
{
    try_to([&] { m_store.emplace(request.program.variables, request.options.store); });
}

void run_recorder::catch_up(std::vector<parcel> results)
{
    std::ranges::move(results, std::back_inserter(m_unsaved));
    for (auto& one : m_cursor.read())
    {
        m_launched_at = std::holds_alternative<event::launched>(one.what) ? clock::now() : m_launched_at;
        m_has_numbers = m_has_numbers || std::holds_alternative<event::metrics>(one.what);
        // Readers take the end from the outcome, and nobody can answer a stored question.
        if (!std::holds_alternative<event::ended>(one.what) && !std::holds_alternative<event::question>(one.what))
        {
            hold(std::move(one.what));
        }
    }
    // If the kernel dies, only the folder says on which machines the saves are.
    const bool needs_nodes = m_is_remote && m_launched_at != never && !m_events.has_ended();
    if (!m_writer && (matters() || needs_nodes) && clock::now() >= m_open_at)
    {
        m_open_at = clock::now() + 1min;
        try_to([&] { open(); });
    }
    if (m_writer)
    {
        show_sign_of_life(m_lock);
        try_to([&] { m_writer->write(); });
        try_to([&] { save_results(); });
    }
}

/// The kernel may die before it has bound them, in the middle of a sweep or for want of memory.
void run_recorder::save_results()
{
    constexpr double bytes_for_each_second = 20e6;
    for (const auto& one : matters() ? std::exchange(m_unsaved, {}) : std::vector<parcel>())
    {
        // Writing them should not add much to the time that it took to make them.
        if (m_run && one.described.where == entry::place::memory &&
            static_cast<double>(one.data->size()) < bytes_for_each_second * (1 + one.seconds))
        {
            save_folder(*m_run).store(one.described, *one.data);
        }
    }
}

void run_recorder::hold(event::any what)
{
    if (m_writer)
    {
        m_writer->add(what);
        return;
    }
    const auto size = size_of(what);
    m_held_bytes += size;
    if (size == 0 || m_held_bytes <= most_held)
    {
        m_held.emplace_back(std::move(what));
    }
    else if (m_held.empty() || m_held.back())
    {
        m_held.emplace_back();
    }
}

bool run_recorder::matters() const
{
    return m_has_numbers || (m_launched_at != never && clock::now() >= m_launched_at + long_run);
}

void run_recorder::open()
{
    if (!m_store)
    {
        return;
    }
    const auto& run = m_run.emplace(m_store->folder_of_run(m_id, m_id, m_facts));
    m_lock = run.create(m_facts);
    auto& writer = m_writer.emplace(run.folder(), limits::stored_output, m_is_remote);
    for (const auto& one : std::exchange(m_held, {}))
    {
        one ? writer.add(*one) : writer.skip();
    }
}

std::optional<stored_job> run_recorder::finish(const cell_outcome& outcome)
{
    catch_up();
    m_unsaved.clear();
    const auto& parcels = outcome.results.all();
    const bool has_failed = outcome.result.how != verdict::ending::ok;
    bool has_folder = false;
    bool has_only_had_maps = false;
    // Autosaves, results that did not fit in memory, and the batches of a `map` are in a folder that a rank has made.
    try_to(
        [&]
        {
            const auto found = m_store ? m_store->find(m_id) : std::nullopt;
            const bool has_mapped = found && fs::exists(found->folder() / "maps");
            has_only_had_maps = has_mapped && fs::is_empty(found->folder() / "maps") &&
                                !fs::exists(found->folder() / "saves") && !outcome.was_cut_off;
            const bool has_entries = found && (has_failed || !parcels.empty()) && !save_folder(*found).list().empty();
            // With resume=on, even a folder without entries has the list of the files that the cell wrote.
            has_folder = found && !has_only_had_maps && (has_mapped || has_entries || m_resumes);
        });
    const bool left_something =
        has_folder || std::ranges::any_of(parcels, &parcel::is_save) || (has_failed && !parcels.empty());
    // Ranks that lose their supervisor save without a word to it.
    const bool may_have_saves = has_failed && outcome.had_work_to_lose && outcome.was_cut_off;
    if (!matters() && !left_something && !may_have_saves)
    {
        m_lock.close();
        try_to([&] { (m_run || has_only_had_maps) && m_store ? m_store->remove(m_id) : void(); });
        return std::nullopt;
    }
    try_to(
        [&]
        {
            if (!m_writer)
            {
                open();
            }
            if (!m_writer || !m_run)
            {
                return;
            }
            m_writer->write();
            m_writer->wait_for_disk();
            save_ending(*m_run, outcome, m_writer->next_number());
        });
    m_lock.close();
    return m_run;
}

void run_recorder::try_to(const std::function<void()>& write)
{
    try
    {
        write();
    }
    catch (const std::runtime_error& error)
    {
        if (matters() && !std::exchange(m_has_complained, true))
        {
            m_events.append(
                event::notice{fmt::format("this run's output cannot be kept in the store: {}", error.what())});
        }
    }
}
} // namespace xdist
