// The core and the real agent, with shell scripts for ranks.
#include <csignal>
#include <iostream>

#include <unistd.h>

#include "output/descriptor_capture.hpp"
#include "session/session.hpp"
#include "support.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
/// Speaks the rank's protocol: runs each cell's module as shell code.
constexpr const char* shell_rank = R"sh(
while read -r order <&4; do
    case $order in
    *'"release"'*) exit ;;
    *'"run_cell"'*)
        cell=${order#*'"cell":'}; cell='"cell":'${cell%%,*}
        echo '{"type":"started",'$cell'}' >&4
        module=${order#*'"module":"'}
        head -c ${order%% *} <&4 >/dev/null
        . "$XEUS_DISTRIBUTED_FOLDER/${module%%\"*}"
        echo '0 0 {"type":"finished",'$cell',"hosts_store":false,"has_spare":false, "weights": ""}' >&4 ;;
    esac
done)sh";

struct shell_session
{
    struct result
    {
        std::string shown;
        verdict ended;
        std::vector<task_outcome> tasks;
    };

    result run_cell(const std::string& line, const std::string& source,
                    const std::function<void(running_cell&)>& when_ready = nullptr)
    {
        cell_request request;
        request.options = core.parse(line, unexpanded);
        request.program.command = {program, "-c", shell_rank};
        request.program.variables = own_environment();
        request.program.variables["TMPDIR"] = temp.path;
        request.module = fmt::format("cell{}", ++cells);
        request.source = shared_bytes(source);
        request.items = strings(request.options.is_sweep() ? 5 : 0, "item");
        core.check(request.options, request.program.variables);
        const auto worker = core.start(request);
        std::string shown;
        const auto deadline = clock::now() + 30s;
        for (bool finished = false; !finished;)
        {
            REQUIRE(clock::now() < deadline);
            for (const auto& event : worker->wait(deadline, finished))
            {
                shown += event.what == cell_output::kind::live ? "" : event.text;
                if (when_ready && event.what == cell_output::kind::out && contains(event.text, "ready"))
                {
                    when_ready(*worker);
                }
            }
        }
        const auto cell = core.finish(*worker);
        return {.shown = shown, .ended = cell.result, .tasks = cell.tasks};
    }

    scratch_folder temp;
    session core{XDIST_AGENT, 10min};
    std::string program = "/bin/sh";
    int cells = 0;
};

bool is_alive(pid_t pid)
{
    return ::kill(pid, 0) == 0;
}
} // namespace

TEST_CASE_FIXTURE(shell_session, "ranks run, and nothing is left of them or their children")
{
    const auto cell = run_cell("nprocs=2 show=1", "setsid sleep 600 &\nprintf '%s of %s: %s' $RANK $WORLD_SIZE $!");
    CHECK(cell.ended.how == verdict::ending::ok);
    REQUIRE(cell.shown.starts_with("[rank 1] 1 of 2: "));
    CHECK_FALSE(is_alive(std::stoi(cell.shown.substr(17))));
    core.close();
    CHECK(fs::is_empty(temp.path));
}

TEST_CASE_FIXTURE(shell_session, "one rank's death stops the others")
{
    const auto cell = run_cell("nprocs=3", "[ $RANK = 2 ] && kill -SEGV $$; sleep 600");
    CHECK(cell.ended.report.headline == "rank 2 died of SIGSEGV");
    CHECK(cell.ended.report.details == "ranks 0-1 only stopped because rank 2 failed.\n");
    CHECK_FALSE(is_alive(cell.tasks[0].pid));
}

TEST_CASE_FIXTURE(shell_session, "two interrupts end a rank that ignores signals")
{
    const auto cell = run_cell("nprocs=1", "trap '' INT TERM 57; echo ready; sleep 600",
                               [](running_cell& worker)
                               {
                                   worker.interrupt();
                                   worker.interrupt();
                               });
    CHECK(cell.ended.how == verdict::ending::interrupted);
    CHECK_FALSE(is_alive(cell.tasks[0].pid));
}

TEST_CASE_FIXTURE(shell_session, "a failed exec and a garbled report are errors, not crashes")
{
    CHECK_SAYS(run_cell("nprocs=1", "echo garbage >&4; sleep 600").ended.report.headline, "not a JSON object");
    CHECK(run_cell("nprocs=1", R"(echo '{"type":"error"}' >&4; sleep 600)").ended.how == verdict::ending::failed);
    program = "/no/such/program";
    CHECK_SAYS(run_cell("nprocs=2", "").ended.report.headline, "cannot run /no/such/program");
}

TEST_CASE_FIXTURE(shell_session, "unthrottled output is held back, not dropped")
{
    const auto cell =
        run_cell("nprocs=2 throttle=off", "yes 0123456789012345678901234567890123456789 | head -n 100000");
    CHECK(std::ranges::count(cell.shown, '\n') == 200'000);
}

TEST_CASE_FIXTURE(shell_session, "a sweep goes on past a failed trial")
{
    const auto cell = run_cell("nprocs=2 each=a as=b", "case $order in *'\"trial\":1'*) exit 3 ;; esac");
    CHECK(std::ranges::count(cell.tasks, task::phase::done, &task_status::state) == 4);
    CHECK_SAYS(cell.ended.report.headline, "1 of 5 trials failed (trial 1)");
}

TEST_CASE_FIXTURE(shell_session, "a group keeps its processes until one dies")
{
    // These ranks report no results, so they are never released.
    const auto pid = run_cell("nprocs=2 group=g", "kept=$RANK").tasks[1].pid;
    CHECK(run_cell("group=g show=1", "echo $kept $$").shown == fmt::format("[rank 1] 1 {}\n", pid));
    CHECK_SAYS(run_cell("group=g", "[ $RANK = 0 ] || exit 5").ended.report.details, "variables are gone");
    CHECK_FALSE(core.has_group("g"));
}

TEST_CASE("a job needs no session and no reader, and a reader that is stuck cannot keep it from stopping")
{
    for (const bool has_stuck_reader : {false, true})
    {
        const scratch_folder folder;
        cell_request request;
        request.options = parse("nprocs=2 grace=0");
        request.program.command = {"/bin/sh", "-c", "head -c 100000000 /dev/zero"};
        request.program.variables = own_environment();
        job alone({.run_id = "run",
                   .options = request.options,
                   .program = request.program,
                   .plan = make_plan(request.options, {})},
                  choose_launcher(request.options, {}), XDIST_AGENT, folder.path);
        const auto log = alone.new_log();
        const auto reader = has_stuck_reader ? std::make_unique<event_log::cursor>(*log) : nullptr;
        REQUIRE(alone.submit(request, log));
        for (const auto deadline = clock::now() + 30s; !log->has_ended(); alone.wait_for_events(deadline))
        {
            REQUIRE(clock::now() < deadline);
            if (has_stuck_reader && log->is_full())
            {
                alone.interrupt();
                alone.interrupt();
            }
        }
        CHECK(alone.take_outcome().result.how ==
              (has_stuck_reader ? verdict::ending::interrupted : verdict::ending::ok));
    }
}

TEST_CASE("captured descriptors deliver whole characters, in order")
{
    std::mutex lock;
    std::string seen;
    std::cout.flush();
    {
        descriptor_capture capture(lock, [&](std::size_t /*stream*/, const std::string& text) { seen += text; });
        write_all(STDOUT_FILENO, std::string(3 * limits::mib, 'x') + "\xC3", "test");
        {
            const std::scoped_lock held(lock);
            capture.drain();
        }
        write_all(STDOUT_FILENO, "\xA9", "test");
        const std::scoped_lock held(lock);
        capture.drain();
    }
    CHECK(seen == std::string(3 * limits::mib, 'x') + "é");
}
