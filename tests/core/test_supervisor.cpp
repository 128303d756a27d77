// The supervisor with a fake launcher and a fake clock.
#include <csignal>

#include "fake_launcher.hpp"
#include "platform/signals.hpp"
#include "supervisor/supervisor.hpp"
#include "support.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
using behaviour = fake_launcher::behaviour;

/// Does for a supervisor what a job's thread does.
struct fake_job
{
    fake_job(unsigned seed, const std::string& line)
        : options(parse(line)), agents(seed, options.nodes.value_or(0)),
          core({.run_id = "run", .options = options, .program = {}, .plan = make_plan(options, {})}, agents, agents.now)
    {
        agents.ranks_stay = !options.group.empty();
        agents.ranks_have_results = options.has_results();
        agents.ranks_have_pulled_names = !options.pull.empty();
    }

    void take_turn()
    {
        const auto exit = agents.check();
        for (const auto& incoming : agents.receive())
        {
            core.on_message(incoming, agents.now);
        }
        core.check_for_lost_nodes(agents.now);
        core.tick(agents.now);
        if (exit)
        {
            core.on_agents_gone(*exit, agents.now);
        }
        for (const auto& [node, message] : core.take_messages())
        {
            agents.send(node, message);
        }
    }

    /// Time passes only up to the supervisor's own deadline, so a missing one is a hang and a stale one a busy loop.
    void run_until(const std::function<bool()>& is_done)
    {
        int turns = 0;
        for (; !core.has_ended() && !is_done() && turns < 100'000; ++turns)
        {
            take_turn();
            if (!core.has_ended() && !is_done() && !agents.advance(core.next_deadline(agents.now)))
            {
                break;
            }
        }
        REQUIRE((is_done() || core.has_ended()));
    }

    void idle_for(clock::duration time)
    {
        const auto has_passed = std::make_shared<bool>();
        agents.after(time, [has_passed] { *has_passed = true; });
        run_until([&] { return *has_passed; });
    }

    /// Has no value if the job had ended already.
    std::optional<cell_outcome> run_cell()
    {
        cell_request request;
        request.options = options;
        request.module = "cell";
        request.items = strings(options.is_sweep() ? 5 : 0, "item");
        agents.announced.clear();
        agents.spares_offered = 0;
        const auto log = std::make_shared<event_log>();
        event_log::cursor reader(*log);
        if (!core.submit(request, log, agents.now))
        {
            return std::nullopt;
        }
        run_until([&] { return log->has_ended(); });
        auto outcome = core.take_outcome(agents.now);
        take_turn();
        events = reader.read();
        return outcome;
    }

    void interrupt_after(clock::duration delay)
    {
        agents.after(delay, [this] { core.interrupt(agents.now); });
    }

    void dismiss()
    {
        core.dismiss(agents.now);
        run_until([] { return false; });
    }

    cell_options options;
    fake_launcher agents;
    supervisor core;
    std::vector<event::numbered> events;
    /// Whether an agent is lost or a second Stop kills, after which a parcel on its way may never arrive.
    bool may_cut_ranks_off = false;
};

void check_events(const std::vector<event::numbered>& events, const cell_outcome& cell)
{
    const auto is_end = [](const event::numbered& one) { return std::holds_alternative<event::ended>(one.what); };
    REQUIRE(std::ranges::count_if(events, is_end) == 1);
    REQUIRE(is_end(events.back()));
    REQUIRE(events.back().number == events.size() - 1);
    REQUIRE(std::get<event::ended>(events.back().what).succeeded == (cell.result.how == verdict::ending::ok));
    std::map<int, task::phase> last_told;
    for (const auto& one : events)
    {
        if (const auto* changed = std::get_if<event::task_changed>(&one.what))
        {
            last_told[changed->status.index] = changed->status.state;
        }
    }
    for (const auto& one : cell.tasks)
    {
        REQUIRE(last_told[one.index] == one.state);
    }
}

void check_verdict(const cell_outcome& cell, bool was_disturbed)
{
    REQUIRE(std::ranges::none_of(cell.tasks, &task_status::is_active));
    if (cell.result.how != verdict::ending::ok)
    {
        REQUIRE(was_disturbed);
        REQUIRE_FALSE(cell.result.report.headline.empty());
        return;
    }
    REQUIRE_FALSE(cell.tasks.empty());
    for (const auto& one : cell.tasks)
    {
        REQUIRE(one.state == task::phase::done);
        const auto is_its_results = [&](const parcel& kept)
        { return kept.task == one.index && !kept.is_save && kept.attempt == cell.last_attempt; };
        const auto& options = cell.request.options;
        const bool owes = !options.gather.empty() || (!options.pull.empty() && one.index == 0);
        REQUIRE(std::ranges::count_if(cell.results.all(), is_its_results) == (owes ? 1 : 0));
    }
}

/// Whatever the verdict, the outcome has each parcel that was announced, to be bound or recovered.
void check_parcels(const cell_outcome& cell, const fake_launcher& agents)
{
    std::set<std::string> kept;
    for (const auto& one : cell.results.all())
    {
        REQUIRE(kept.emplace(one.data->view()).second);
    }
    // Processes are numbered in order. Of the attempts before the last, only the longest is kept.
    const auto ranks = static_cast<int>(cell.tasks.size());
    bool was_any_earlier = false;
    bool has_pulled_names = false;
    for (const auto& [text, one] : agents.announced)
    {
        CAPTURE(text);
        const bool is_earlier = cell.last_attempt > 0 && one.process < cell.last_attempt * ranks;
        REQUIRE((kept.contains(text) || !one.could_be_had || is_earlier));
        was_any_earlier = was_any_earlier || (is_earlier && one.could_be_had);
        has_pulled_names = has_pulled_names || (one.has_pulled_names && kept.contains(text));
    }
    REQUIRE(was_any_earlier == std::ranges::any_of(cell.results.all(),
                                                   [&](const parcel& one) { return one.attempt < cell.last_attempt; }));
    REQUIRE((has_pulled_names || agents.spares_offered == 0));
}

/// Schedules the faults that are not a rank's own. Returns whether there is one.
bool disturb(fake_job& job)
{
    auto& agents = job.agents;
    const auto delay = agents.up_to(agents.pick(2) == 0 ? 5s : 300ms);
    const auto fault = agents.pick(10);
    if (fault == 0)
    {
        agents.after(delay, [&] { agents.kill_agents(); });
    }
    else if (fault == 1)
    {
        agents.after(delay, [&] { agents.freeze_agent(); });
    }
    else if (fault <= 4)
    {
        job.interrupt_after(delay);
    }
    if (fault == 4)
    {
        job.interrupt_after(delay + agents.up_to(4s));
    }
    job.may_cut_ranks_off = job.may_cut_ranks_off || fault <= 1 || fault == 4;
    return fault <= 4;
}

void play(unsigned seed, std::map<std::string, int>& endings)
{
    const strings kinds{"nprocs=3",         "nprocs=2 nodes=2",         "nprocs=2 each=a as=b",
                        "nprocs=3 group=g", "nprocs=2 nodes=3 group=g", "nprocs=2 per_trial=2 each=a as=b"};
    const strings extras{"", " gather=x", " gather=x timeout=4", " grace=5", " pull=y", " pull=y gather=x"};
    const auto* restarts = seed % kinds.size() < 2 && seed % 7 < 3 ? " restarts=2" : "";
    const auto& kind = kinds[seed % kinds.size()];
    const auto& extra = extras[seed / kinds.size() % (extras.size() - (contains(kind, "each") ? 2 : 0))];
    fake_job job(seed, kind + extra + restarts);
    bool was_disturbed = job.options.timeout.has_value();
    job.agents.choose = [&, odds = 2 + job.agents.pick(12)]
    {
        const auto acts =
            job.agents.pick(odds) == 0 ? static_cast<behaviour>(job.agents.pick(13)) : behaviour::finishes;
        was_disturbed = was_disturbed || acts != behaviour::finishes;
        job.may_cut_ranks_off = job.may_cut_ranks_off || acts == behaviour::writes_garbage;
        return acts;
    };
    for (int count = job.options.group.empty() ? 1 : 3; count > 0; --count)
    {
        was_disturbed = disturb(job) || was_disturbed;
        job.idle_for(0ms);
        // Only the user can end a cell that hangs.
        const auto is_running = std::make_shared<bool>(true);
        job.agents.after(30s, [&job, is_running] { *is_running ? job.core.interrupt(job.agents.now) : void(); });
        const auto began_at = job.agents.now;
        const auto cell = job.run_cell();
        *is_running = false;
        if (!cell)
        {
            REQUIRE((was_disturbed && job.core.why_ended()));
            break;
        }
        REQUIRE(job.agents.now - began_at < 2min);
        check_events(job.events, *cell);
        check_verdict(*cell, was_disturbed);
        if (!job.may_cut_ranks_off)
        {
            check_parcels(*cell, job.agents);
        }
        REQUIRE((cell->has_job_ended || !job.options.group.empty()));
        REQUIRE((!cell->has_job_ended || job.agents.living_processes() == 0));
        ++endings[fmt::format("{} {}", kind, static_cast<int>(cell->result.how))];
    }
    job.dismiss();
    REQUIRE(job.agents.living_processes() == 0);
}

/// The signals that one rank gets when it ignores a Stop, each with its whole seconds after that.
std::string signals_after_stop(const std::string& line, std::optional<clock::duration> second_stop = std::nullopt)
{
    fake_job job(0, line);
    job.agents.choose = [] { return behaviour::ignores_signals; };
    const auto stopped_at = job.agents.now + 10s;
    job.interrupt_after(10s);
    job.interrupt_after(10s + second_stop.value_or(1h));
    job.run_cell();
    strings seen;
    for (const auto& [number, time] : job.agents.signals)
    {
        seen.push_back(fmt::format("{} {}", signal_name(number), (time - stopped_at) / 1s));
    }
    return join(seen, ", ");
}
} // namespace

TEST_CASE("in any order of events, a cell gets exactly one verdict, no parcel is dropped and no process is left")
{
    const auto seeds = to_integer(lookup(own_environment(), "XEUS_DISTRIBUTED_EXAMPLES").value_or("")).value_or(1000);
    std::map<std::string, int> endings;
    for (unsigned seed = 0; std::cmp_less(seed, seeds); ++seed)
    {
        CAPTURE(seed);
        play(seed, endings);
    }
    // Each of the five kinds of job has succeeded, failed and been interrupted.
    CHECK(endings.size() == 18);
}

TEST_CASE("a stop gets harsher at the times that the manual gives")
{
    CHECK(signals_after_stop("nprocs=1") == "SIGINT 0, SIGTERM 3, SIGKILL 5");
    CHECK(signals_after_stop("nprocs=1 group=g") == "SIGINT 0, SIGTERM 6, SIGKILL 8");
    CHECK(signals_after_stop("nprocs=1", 1s) == "SIGINT 0, SIGTERM 1, SIGKILL 1");
    CHECK(signals_after_stop("nprocs=1 group=g", 3s) == "SIGINT 0, SIGTERM 3, SIGKILL 3");
}

TEST_CASE("a rank that does not die costs a peer that handles the stop none of its grace")
{
    for (unsigned seed = 0; seed < 10; ++seed)
    {
        fake_job job(seed, "nprocs=2 grace=60");
        job.agents.choose = [acts = behaviour::handles_the_stop]() mutable
        { return std::exchange(acts, behaviour::outlives_sigkill); };
        job.interrupt_after(10s);
        CHECK(job.run_cell().value_or(cell_outcome()).tasks.at(0).state == task::phase::done);
    }
}

TEST_CASE("a Stop at any moment of a failing cell is never followed by a restart")
{
    for (unsigned seed = 0; seed < 300; ++seed)
    {
        CAPTURE(seed);
        fake_job job(seed, "nprocs=2 restarts=1000");
        job.agents.choose = [] { return behaviour::raises; };
        int restarts_before = -1;
        job.agents.after(job.agents.up_to(5s),
                         [&]
                         {
                             restarts_before = job.core.nodes().restart_count();
                             job.core.interrupt(job.agents.now);
                         });
        job.run_cell();
        REQUIRE(job.core.nodes().restart_count() == restarts_before);
        const auto is_stop = [](const event::numbered& one)
        {
            return std::holds_alternative<event::stopping>(one.what) &&
                   std::get<event::stopping>(one.what).was_interrupted;
        };
        const auto is_notice = [](const event::numbered& one)
        {
            return std::holds_alternative<event::notice>(one.what) &&
                   contains(std::get<event::notice>(one.what).text, "again");
        };
        REQUIRE(std::none_of(std::ranges::find_if(job.events, is_stop), job.events.end(), is_notice));
    }
}

TEST_CASE("a silent node is named")
{
    fake_job job(0, "nprocs=1 nodes=2");
    job.agents.choose = [] { return behaviour::hangs; };
    job.agents.after(10s, [&] { job.agents.freeze_agent(); });
    CHECK_SAYS(job.run_cell().value_or(cell_outcome()).result.report.headline, "was lost: nothing has come from it");
}

TEST_CASE("a message that makes no sense is the cell's error")
{
    const auto error_after = [](int node, const raw_message& message)
    {
        fake_job job(0, "nprocs=1");
        job.agents.choose = [] { return behaviour::hangs; };
        job.agents.after(1s, [&] { job.core.on_message({node, "", message}, job.agents.now); });
        return job.run_cell().value_or(cell_outcome()).result.report.headline;
    };
    const auto from_a_rank = [](const from_rank::message& message)
    { return from_agent::encode(from_agent::report{0, from_rank::encode(message)}); };
    CHECK_SAYS(error_after(0, {R"({"type":"news"})", {}}), "unknown type 'news'");
    CHECK_SAYS(error_after(7, from_agent::encode(from_agent::heartbeat{})), "node 7");
    CHECK_SAYS(error_after(0, from_agent::encode(from_agent::spawned{9, 1})), "process 9");
    CHECK_SAYS(error_after(0, from_a_rank(from_rank::hello{protocol_version + 1})), "another build");
    CHECK_SAYS(error_after(0, from_a_rank(from_rank::bad_message{"it is odd"})), "could not read a message: it is odd");
}

TEST_CASE("each cursor reads every event once, and only a cursor holds events back")
{
    int rooms_made = 0;
    event_log log([&] { ++rooms_made; });
    const event::output large{.bytes = shared_bytes(std::string(5 * limits::mib, 'x'))};
    log.append(large);
    CHECK_FALSE(log.is_full());
    rooms_made = 0;
    event_log::cursor quick(log);
    event_log::cursor slow(log);
    log.append(large);
    CHECK(quick.read().at(0).number == 1);
    log.append(event::ended{});
    CHECK(log.is_full());
    CHECK(slow.read().size() == 2);
    CHECK((!log.is_full() && rooms_made == 1));
    CHECK((quick.wait() && !slow.wait()));
    CHECK(quick.read().at(0).number == 2);
}
