"""Ranks' output."""

import os
import re
import time
from pathlib import Path

from ..support.jobs import MEET

WAIT = (
    "import os, time\n"
    "def wait_for(name):\n"
    "    while not os.path.exists(name):\n"
    "        time.sleep(0.01)\n"
    "    os.remove(name)"
)


def log_dir(kernel):
    return Path(kernel.value("str(__import__('xeus_distributed').last_run().log_dir)"))


def test_lines_are_live_whole_and_on_their_own_stream(kernel):
    kernel.ok(WAIT)
    cell = (
        kernel.start(r"""
        %%distributed nprocs=1
        import ctypes, subprocess, sys
        print("python")
        print("problem", file=sys.stderr)
        ctypes.CDLL(None).printf(b"native\n")
        subprocess.run(["echo", "child"])
        os.write(1, b"caf\xc3")
        wait_for("go")
        os.write(1, b"\xa9 \xff\x00\n")
        print("\ud800", end="")
    """)
        .until_shown("[rank 0] child\n")
        .until(lambda cell: "[rank 0] caf" in cell.panel)
    )
    (kernel.folder / "go").touch()
    assert cell.finish().out == "".join(
        f"[rank 0] {text}\n" for text in ["python", "native", "child", "café \ufffd\ufffd", "\\ud800"]
    )
    assert cell.err.startswith("[rank 0] problem\n") and "not text" in cell.err


def test_lines_of_ranks_and_their_threads_are_never_spliced_and_keep_their_order(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=3
        import threading
        def count(name):
            for number in range(2000):
                print(rank, name, number)
        thread = threading.Thread(target=count, args=["thread"])
        thread.start(), count("main"), thread.join();
    """)
    for rank in range(3):
        for name in ("main", "thread"):
            assert re.findall(rf"^\[rank {rank}\] {rank} {name} (\d+)$", cell.out, re.MULTILINE) == list(
                map(str, range(2000))
            )
    assert len(cell.lines) == 12000 and len(cell.messages) < 200


def test_progress_bars_are_one_live_line_a_rank_and_save_their_last_state(kernel):
    kernel.ok("import time; from tqdm.auto import tqdm")
    cell = kernel.ok("""
        %%distributed nprocs=2
        for step in tqdm(range(200), mininterval=0):
            time.sleep(0.005)
            if step % 50 == 0:
                tqdm.write(f"log {step}")
                for _ in tqdm(range(20), mininterval=0, leave=False):
                    pass
    """)
    for rank in (0, 1):
        live = [re.findall(rf"\[rank {rank}\].*", panel["text/plain"]) for panel in cell.panels]
        assert max(map(len, live)) == 1 and len({lines[0] for lines in live if lines}) >= 2
    assert cell.lines == sorted(f"[rank {rank}] log {step}" for rank in (0, 1) for step in (0, 50, 100, 150))
    assert cell.saved_text.count("/200") == cell.saved_text.count("200/200") == 2


def test_show_and_logs(kernel):
    cell = kernel.fails(
        f"%%distributed nprocs=2 show=0 logs='my logs'\nprint('from', rank){MEET}1 / (1 - rank);",
        "RankError",
        "ZeroDivisionError",
    )
    assert cell.out == "[rank 0] from 0\n"
    assert log_dir(kernel) == kernel.folder / "my logs"
    assert (log_dir(kernel) / "rank-1.stdout").read_text() == "from 1\n"
    shown = kernel.ok("%distributed logs 1").out
    assert "[rank 1] from 1\n" in shown and "from 0" not in shown
    kernel.fails("%distributed logs 2", "UsageError", "0 to 1")
    assert kernel.value(
        "[(one.state, one.duration > 0) for one in __import__('xeus_distributed').last_run().ranks]"
    ) == [("done", True), ("failed", True)]


def test_a_flood_shows_its_start_and_end_and_logs_every_byte(kernel):
    cell = kernel.ok("%%distributed nprocs=2\nfor number in range(500_000):\n    print('line', number)")
    expected = "".join(f"line {number}\n" for number in range(500_000))
    for rank in (0, 1):
        assert (log_dir(kernel) / f"rank-{rank}.stdout").read_text() == expected
        shown = re.findall(rf"^\[rank {rank}\] line (\d+)$", cell.out, re.MULTILINE)
        hidden = re.findall(rf"^\[rank {rank}\] … (\d+) lines only in .*rank-{rank}.stdout", cell.out, re.MULTILINE)
        assert (shown[0], shown[-1], len(shown) + sum(map(int, hidden))) == ("0", "499999", 500_000)
    assert len(cell.out) < 3_000_000


def test_throttle_off_shows_every_line(kernel):
    cell = kernel.ok("%%distributed nprocs=2 throttle=off\nfor number in range(150_000):\n    print(number)")
    assert re.findall(r"\[rank 1\] (\d+)", cell.out) == list(map(str, range(150_000)))


def test_an_endless_flood_can_be_interrupted(kernel):
    cell = kernel.start("%%distributed nprocs=2 grace=600\nwhile True:\n    print('y' * 50)").until_shown("held back")
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"


def test_a_huge_line_and_a_full_disk_each_give_a_notice(xkernel):
    cell = xkernel.ok("%%distributed nprocs=1\nprint('x' * 100_000_000)\nprint('after')")
    assert "more of this line only in the log" in cell.out and cell.out.endswith("after\n") and len(cell.out) < 100_000
    assert (log_dir(xkernel) / "rank-0.stdout").stat().st_size == 100_000_007
    (xkernel.folder / "full").mkdir()
    (xkernel.folder / "full" / "rank-0.stdout").symlink_to("/dev/full")
    cell = xkernel.ok("%%distributed nprocs=1 logs=full\nprint('still shown')")
    assert cell.out == "[rank 0] still shown\n" and cell.err.count("No space left") == 1


def test_rich_output_is_labelled_and_text_is_never_html(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=2
        import time
        if rank == 1:
            import pandas
            from IPython.display import HTML, display
            display(pandas.DataFrame({"column": [1]}))
            display(HTML("<i>old</i>"), display_id=True).update(HTML("<i>new</i>"))
        else:
            import matplotlib.pyplot as plt
            plt.plot([1, 2])
            print("<script>alert(1)</script>", end="")
            time.sleep(0.5)
        "<b>same</b>"
    """)
    rich = [data.get("text/html", "") for data in cell.saved]
    assert (
        sum("<th>column</th>" in html for html in rich)
        == rich.count("<i>new</i>")
        == sum("image/png" in data for data in cell.saved)
        == 1
    )
    assert cell.lines.count("[rank 1]") == 2 and cell.lines.count("[rank 0]") == 1
    assert {"text/plain": "[ranks 0-1] '<b>same</b>'"} in cell.saved
    live = "".join(panel.get("text/html", "") for panel in cell.panels)
    assert "&lt;script&gt;" in live and "<script>" not in live


def test_the_last_expression_is_grouped_by_value(kernel):
    assert kernel.ok("%%distributed nprocs=3\nrank % 2").saved_text.split("\n")[:2] == ["[ranks 0, 2] 0", "[rank 1] 1"]
    assert "[rank" not in kernel.ok("%%distributed nprocs=1\nrank;  # hidden").saved_text


def test_clear_output_clears_only_that_rank(kernel):
    kernel.ok(WAIT)
    cell = kernel.start("""
        %%distributed nprocs=2
        from IPython.display import clear_output
        print("first"), display("shown")
        if rank == 0:
            wait_for("go")
            for frame in range(2000):
                clear_output(wait=True)
                print("frame", frame), display(frame)
    """).until(lambda cell: cell.saved_text.count("'shown'") == 2)
    (kernel.folder / "go").touch()
    left = [line for line in cell.finish().saved_text.splitlines() if line.startswith("[")]
    assert left == ["[rank 1] first", "[rank 1] 'shown'", "[rank 0] frame 1999", "[rank 0] 1999"]


def test_a_flood_of_displays_stays_under_the_message_limit_and_keeps_the_last_update(xkernel):
    began_at = time.monotonic()
    cell = xkernel.ok(
        "%%distributed nprocs=1\n"
        "handle = display(0, display_id=True)\n"
        "for n in range(5000):\n"
        "    display('x'), handle.update(n)"
    )
    # A burst is allowed, and then a steady rate, so a slow machine sends more.
    assert len(cell.messages) < 1000 + 200 * (time.monotonic() - began_at)
    assert "came too fast" in cell.err and {"text/plain": "[rank 0] 4999"} in cell.saved


def test_a_long_run_has_a_panel_that_ends_as_one_line(kernel):
    kernel.ok(WAIT)
    assert kernel.ok("%%distributed nprocs=1\npass").panels == []
    cell = kernel.start("%%distributed nprocs=2 gpus=none\nif rank:\n    wait_for('go')")
    cell.until(lambda cell: re.search(r"rank 0 +done +CPU.*\nrank 1 +running +CPU +[\d.]+ s +\d+ MiB", cell.panel))
    assert "text/html" in cell.panels[-1]
    (kernel.folder / "go").touch()
    assert re.fullmatch(r"2 ranks: 2 done · [\d.]+ s\n", cell.finish().saved_text)


def test_a_notebook_thread_that_prints_during_the_cell_is_not_labelled(xkernel):
    xkernel.ok(
        WAIT
        + (
            "\n"
            "import threading\n"
            "threading.Thread(target=lambda: (wait_for('started'), print('from a thread'), open('go', "
            "'w'))).start()"
        )
    )
    assert xkernel.ok("%%distributed nprocs=1\nopen('started', 'w'); wait_for('go'); print('mine')").lines == [
        "[rank 0] mine",
        "from a thread",
    ]


def test_completion_and_help(kernel):
    def matches(code):
        return kernel.request("complete", code)["matches"]

    kernel.ok("import os")
    kernel.ok("%%distributed nprocs=1 group=g\nonly_in_ranks = 1")
    assert matches("%%distributed nprocs=2 ga") == ["gather="]
    assert matches("%%distributed init=gl") == ["gloo"]
    assert matches("%distributed sto") == ["stop"]
    assert any(one.endswith("getcwd") for one in matches("%%distributed nprocs=2\nos.getcw"))
    assert "world_size" in matches("%%distributed nprocs=2\nworld_")
    assert "only_in_ranks" in matches("%%distributed group=g\nonly_in") and not matches(
        "%%distributed nprocs=2\nonly_in"
    )
    assert "ranks per node" in kernel.request("inspect", "%%distributed nprocs=2\npass", 17)["data"]["text/plain"]
    assert (
        "current working directory"
        in kernel.request("inspect", "%%distributed nprocs=2\nos.getcwd")["data"]["text/plain"]
    )
    assert "standby=off" in kernel.ok("%%distributed?").reply["payload"][0]["data"]["text/plain"]


def test_completion_offers_a_run_only_where_it_need_not_be_a_job(xkernel):
    xkernel.ok("%%distributed nprocs=1\n__import__('xeus_distributed').report(loss=1)")
    run = xkernel.value("__import__('xeus_distributed').runs()[0].name")
    xkernel.ok("%%distributed nprocs=1 background=job\npass")
    for command in ("show ", "forget ", "recover run="):
        assert {run, "job"} <= set(xkernel.request("complete", f"%distributed {command}")["matches"])
    assert xkernel.request("complete", "%%distributed into=")["matches"] == ["job"]


def test_a_reconfigured_stream_keeps_its_order(xkernel):
    cell = xkernel.ok(
        "%%distributed nprocs=1\nimport sys\nprint('a', 'é', 'b')\n"
        "sys.stdout.reconfigure(write_through=False, encoding='ascii', errors='replace')\nprint('c', 'é', 'd')"
    )
    assert cell.out == "[rank 0] a é b\n[rank 0] c ? d\n"


def test_a_streams_write_method_travels_and_a_closed_stream_refuses(xkernel):
    xkernel.ok("import sys; write = sys.stdout.write")
    cell = xkernel.fails(
        "%%distributed nprocs=1\nwrite('sent\\n')\nsys.stdout.close()\nprint('late')", "RankError", "closed file"
    )
    assert cell.out == "[rank 0] sent\n"


def test_a_notebook_thread_that_holds_the_gil_does_not_hold_up_a_flood(xkernel):
    os.mkfifo(xkernel.folder / "done")
    xkernel.ok("""
        import ctypes, os, threading, time
        def hold_the_gil():
            while not os.path.exists("began"): time.sleep(0.01)
            ctypes.PyDLL(None).system(b"rm began; timeout 60 cat done")
        threading.Thread(target=hold_the_gil).start()
    """)
    flood = """
        %%distributed nprocs=1
        open("began", "w")
        while os.path.exists("began"): time.sleep(0.01)
        for _ in range(30_000): print("x" * 1000)
        open("done", "w").close()
    """
    assert xkernel.start(flood).finish(30).status == "ok"
