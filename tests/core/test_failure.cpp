#include "failure/remedies.hpp"
#include "failure/report.hpp"
#include "supervisor/diagnosis/collective_watch.hpp"
#include "support.hpp"

using namespace xdist;

namespace
{
cell_sources one_cell()
{
    return {{"cell_1.py", {.label = "Cell In[1]", .text = "#\nwait()\nwork()"}}};
}

constexpr const char* in_barrier = "Stack (most recent call first):\n"
                                   "  File \"/lib/c10d.py\", line 9 in barrier\n"
                                   "  File \"/lib/logger.py\", line 4 in wrapper\n"
                                   "  File \"/tmp/\\xe9 \", line/cell_1.py\", line 2 in <module>\n"
                                   "  File \"/lib/xeus_distributed/rank/cell.py\", line 7 in run\n";

rank_outcome raised(int rank, int order, const std::string& summary)
{
    return {.rank = rank,
            .how = rank_outcome::ending::failed,
            .fault = {.summary = summary,
                      .traceback = "Traceback\n" + summary + '\n',
                      .signature = summary.substr(0, 8),
                      .exit_code = 1,
                      .order = order},
            .frames = {},
            .last_errors = ""};
}
} // namespace

TEST_CASE("equal stacks are grouped under the user's own line")
{
    std::vector<rank_outcome> outcomes;
    outcomes.reserve(8);
    for (int rank = 0; rank < 8; ++rank)
    {
        outcomes.push_back({.rank = rank,
                            .how = rank == 1 ? rank_outcome::ending::finished : rank_outcome::ending::stopped,
                            .fault = {},
                            .frames = parse_stack(in_barrier),
                            .last_errors = ""});
    }
    CHECK(report_places(outcomes, "rank", one_cell()) ==
          "ranks 0, 2-7: line 2, in `barrier`\n    Cell In[1], line 2: wait()\n    /lib/c10d.py, line 9, in "
          "barrier\nrank 1: finished\n");
}

TEST_CASE("a crash shows the thread that crashed")
{
    const auto frames = parse_stack("Current thread 0x1 (most recent call first):\n  File \"a\", line 1 in f\n\nThread "
                                    "0x2 (most recent call first):\n  File \"b\", line 2 in g\n");
    CHECK(describe_place(frames, {}) == "outside the cell's code, in `f`");
}

TEST_CASE("a peer's complaint is never the cause, even when it comes first")
{
    const auto report = report_failure({raised(0, 1, "RuntimeError: [gloo/pair.cc] Connection closed by peer"),
                                        raised(1, 3, "KeyError: 1"), raised(2, 2, "KeyError: 2")},
                                       "rank", {}, false);
    CHECK(report.rank == 2);
    CHECK(report.details ==
          "[ranks 1-2] Traceback\nKeyError: 2\n  on rank 1: KeyError: 1\nrank 0 only stopped because rank 2 failed.\n");
    CHECK_FALSE(is_lost_peer("ConnectionResetError: Connection reset by peer"));
}

TEST_CASE("the usual GPU failures get a remedy")
{
    CHECK_SAYS(report_failure({raised(0, 1, "torch.OutOfMemoryError: CUDA out of memory.")}, "rank", {}, false).details,
               "batch size");
    CHECK_SAYS(remedy_for("Duplicate GPU detected : rank 0 and rank 1"), "set_device");
    CHECK_SAYS(remedy_for("Multiple Ranks are using the same GPU/Partition"), "set_device");
    CHECK_SAYS(remedy_for("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"), "XLA_PYTHON_CLIENT");
    CHECK_SAYS(remedy_for("Error while creating shared memory segment /dev/shm/nccl-x"), "--shm-size");
    CHECK_SAYS(remedy_for("Watchdog caught collective operation timeout"), "same order");
    CHECK(remedy_for("KeyError").empty());
}

TEST_CASE("a stall is announced once, and only for one long call that the others are not in")
{
    std::vector<task> tasks(2);
    tasks[1].index = 1;
    tasks[0].state = tasks[1].state = task::phase::running;
    const auto start = clock::now();
    collective_watch watch;
    const auto at = [&](int rank, const char* call, clock::duration after)
    { watch.record(rank, {.stack = in_barrier, .collective = call, .recent = {}, .begun = {}}, start + after); };
    at(0, "first", 0s);
    at(1, "first", 0s);
    CHECK_FALSE(watch.check(tasks, one_cell(), start + 31s));
    tasks[1].state = task::phase::done;
    at(0, "second", 32s);
    CHECK_FALSE(watch.check(tasks, one_cell(), start + 60s));
    CHECK_SAYS(watch.check(tasks, one_cell(), start + 62s).value_or(""), "rank 1: finished");
    CHECK_FALSE(watch.check(tasks, one_cell(), start + 99s));
}
