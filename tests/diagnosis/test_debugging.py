"""Gutter breakpoints in ranks, and post-mortem prompts."""

import psutil

from ..support.debugger import Debugger
from ..support.kernel import Kernel, is_rank

FUNCTION = "def double(value):\n    doubled = 2 * value\n    return doubled"
CELL = "%%distributed nprocs=2 gather=result{}\nown = rank + 10\nresult = double(own)\nresult += 1"


def test_breakpoints_stop_the_ranks_which_show_as_threads():
    with Kernel() as kernel:
        kernel.ok(FUNCTION)
        debugger = Debugger(kernel)
        code = CELL.format("")
        in_cell, in_function = debugger.break_at(code, 3), debugger.break_at(FUNCTION, 3)
        debugger.ask("configurationDone")
        cell = kernel.start(code)
        threads = debugger.stopped(2)
        names = {one["id"]: one["name"] for one in debugger.ask("threads")["threads"]}
        zero, one = sorted(threads, key=names.get)
        assert (names[zero], names[one]) == ("rank 0", "rank 1")
        frame = debugger.frames(one)[0]
        assert (frame["source"]["path"], frame["line"], debugger.variables(frame)["own"]) == (in_cell, 3, "11")
        ranks = [process for process in kernel.processes() if is_rank(process)]
        assert len(ranks) == 2 and not any(psutil.Process(process.pid).net_connections() for process in ranks)
        debugger.ask("evaluate", expression="own = 20", frameId=frame["id"], context="repl")
        for thread in threads:
            debugger.ask("continue", threadId=thread)
        kernel_is_in = lambda thread: debugger.frames(thread)[:1] and debugger.frames(thread)[0]["source"]["path"]  # noqa: E731
        cell.until(lambda _: all(kernel_is_in(thread) == in_function for thread in debugger.stopped(2)))
        inner, outer = debugger.frames(one)[:2]
        assert debugger.variables(inner) == {"value": "20", "doubled": "40"} and outer["source"]["path"] == in_cell
        debugger.ask("disconnect", restart=False, terminateDebuggee=False)
        assert cell.finish().text == "" and kernel.value("result") == [21, 41]


def test_a_group_follows_changed_breakpoints_and_a_stop_ends_a_halt():
    with Kernel() as kernel:
        debugger = Debugger(kernel)
        kernel.ok(FUNCTION)
        code = CELL.format(" group=g grace=600")
        debugger.break_at(code, 4)
        debugger.ask("configurationDone")
        cell = kernel.start(code)
        debugger.stopped(2)
        kernel.interrupt()
        assert cell.finish().ename == "KeyboardInterrupt" and debugger.ask("debugInfo")["stoppedThreads"] == []
        assert "are gone" not in cell.text
        debugger.break_at(code)
        assert kernel.ok(code).text == "" and kernel.value("result") == [21, 23]
        debugger.break_at(FUNCTION, 2)
        assert "breakpoints are ignored" in kernel.ok(CELL.format(" background=job")).err
        kernel.ok("%distributed attach job")


def test_ipykernel_says_that_breakpoints_are_ignored():
    with Kernel("ipykernel") as kernel:
        kernel.ok(FUNCTION)
        debugger = Debugger(kernel)
        debugger.break_at(CELL.format(""), 3)
        debugger.ask("configurationDone")
        assert "breakpoints are ignored" in kernel.ok(CELL.format("")).err
        assert kernel.ok("%%distributed nprocs=1\npass").err == ""


def converse(kernel, code, *answers):
    cell, prompts = kernel.start(code, allow_stdin=True), []
    for answer in answers:
        prompts.append(kernel.prompt()["prompt"])
        kernel.client.input(answer)
    return cell.finish(), prompts


FAILING = "def divide(by):\n    local = 40 + rank\n    return 1 / by\ndivide(1 - rank)"


def test_with_debug_on_a_failing_rank_waits_at_a_prompt(kernel):
    cell, prompts = converse(kernel, f"%%distributed nprocs=2 debug=on\n{FAILING}", "p local", "q")
    assert prompts == ["[rank 1] (Pdb) "] * 2 and "[rank 1] 41" in cell.out
    assert "ZeroDivisionError" in cell.err and "ZeroDivisionError" in cell.traceback
    kernel.fails("%debug", "UsageError", "debug=on")
    kernel.fails(f"%%distributed nprocs=2 debug=on\n{FAILING}", "RankError", "rank 1 failed: ZeroDivisionError")


def test_a_groups_last_error_can_be_opened_again_and_again(kernel):
    kernel.ok("%distributed config pull=x timeout=60")
    kernel.fails(f"%%distributed nprocs=2 group=g\nx = 1\n{FAILING}", "RankError")
    for command in ("%debug", "%distributed debug", "%distributed debug 1"):
        cell, _ = converse(kernel, command, "p local", "q")
        assert cell.status == "ok" and "[rank 1] 41" in cell.out
    assert "no error to debug" in kernel.ok("%distributed debug 0").err
    kernel.fails("%distributed debug 2", "UsageError", "the last is 1")
