import os
import shutil
import signal
import subprocess
import sys

import pytest

from ..support.kernel import WITH_500_MB, Kernel, is_gone, wait_until
from ..support.training import has_in_command

ERROR = "(lambda e: (e.rank, e.exit_code, e.signal))(__import__('sys').last_value)"
READY = 'print("ready")'


def test_the_first_error_is_the_cause_and_the_rest_fell_with_it(kernel):
    kernel.ok("def divide(x):\n    return 1 / x\nkept = 1")
    cell = kernel.fails(
        """
        %%distributed nprocs=3 pull=kept
        import time
        kept = 2
        if rank == 1:
            divide(0)
        time.sleep(600)
    """,
        "RankError",
        "line 5, in <module>",
        "line 2, in divide",
        "return 1 / x",
        "ranks 0, 2 only stopped because rank 1 failed",
    )
    assert "xeus_distributed" not in cell.text
    assert kernel.value(ERROR) == (1, 1, None)
    assert "ZeroDivisionError" in kernel.value("__import__('sys').last_value.remote_traceback")
    assert kernel.value("kept, isinstance(__import__('sys').last_value, __import__('xeus_distributed').RankError)") == (
        1,
        True,
    )


def test_the_same_error_on_several_ranks_is_shown_once(kernel):
    kernel.ok("%%distributed nprocs=3 group=g\npass")
    cell = kernel.fails("%%distributed group=g\nraise ValueError('same')", "RankError", "[ranks 0-2] Traceback")
    assert cell.text.count("Traceback") == 1


@pytest.mark.parametrize(
    ("death", "fields", "fragments"),
    [
        ("ctypes.string_at(0)", (1, None, signal.SIGSEGV), ["SIGSEGV", "line 5: ctypes.string_at(0)"]),
        ("os.abort()", (1, None, signal.SIGABRT), ["SIGABRT", "line 5: os.abort()"]),
        ("os.kill(os.getpid(), 9)", (1, None, signal.SIGKILL), ["SIGKILL", "memory"]),
        ("os._exit(7)", (1, 7, None), ["status 7"]),
        ("sys.exit(3)", (1, 3, None), ["SystemExit: 3"]),
        ("sys.exit('no data')", (1, 1, None), ["no data"]),
        ("raise ValueError('\\ud800' + 'x' * 10**7)", (1, 1, None), ["characters left out"]),
    ],
)
def test_a_death_is_named_after_the_ranks_last_words(kernel, death, fields, fragments):
    code = (
        "%%distributed nprocs=2\n"
        "import ctypes, os, sys, time\n"
        "if rank == 1:\n"
        "    print('last', 'words', end='')\n"
        f"    {death}\n"
        "time.sleep(600)"
    )
    assert kernel.fails(code, "RankError", *fragments).out == "[rank 1] last words\n"
    assert kernel.value(ERROR) == fields


def test_an_interrupt_shows_where_each_rank_was_and_lets_it_clean_up(kernel):
    kernel.ok("import time\ndef wait():\n    print('ready'); time.sleep(600)\nkept = 1")
    cell = kernel.start("""
        %%distributed nprocs=3 grace=600
        try:
            if rank == 1:
                print("ready"); time.sleep(600)
            wait()
        except KeyboardInterrupt:
            time.sleep(0.3)
            print("cleaned up")
            raise
    """).until_shown("ready", 3)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    assert cell.out.count("cleaned up") == 3
    assert "rank 1: line 4" in cell.text and "ranks 0, 2: Cell In[" in cell.text and "line 3, in `wait`" in cell.text
    assert kernel.value("kept") == 1


def test_a_timeout_shows_a_rank_that_holds_the_gil_in_native_code(xkernel):
    code = (
        "%%distributed nprocs=2 timeout=2\n"
        "import ctypes\n"
        "libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)\n"
        "if rank:\n"
        "    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)"
    )
    xkernel.fails(code, "RankError", "timeout=2", "rank 1: line 5", "rank 0: finished")


STUBBORN = f"""
    %%distributed nprocs=2 grace=600
    import fcntl, signal, time
    signal.signal(signal.SIGINT, on_stop), signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lock = open(f"lock{{rank}}", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    {READY}
    time.sleep(pause)
"""


@pytest.mark.parametrize("interrupts", [1, 2])
def test_a_rank_that_ignores_signals_is_killed(xkernel, interrupts):
    """A rank that is in its handler has 600 s of grace, so only the second Stop can end it."""
    xkernel.ok("import signal, time\npause = 600")
    xkernel.ok(f"on_stop = {'signal.SIG_IGN' if interrupts == 1 else 'lambda *_: time.sleep(600)'}")
    cell = xkernel.start(STUBBORN).until_shown("ready", 2)
    xkernel.interrupt()
    if interrupts == 2:
        cell.until_shown("still handling")
        xkernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    xkernel.ok("pause = 0")
    xkernel.ok(STUBBORN)


LATE_REPORT = """
import signal
from xeus_distributed.rank import link, messages
send = link.send
def send_only_when_called_off(*reports):
    if type(reports[0]) is not messages.Started:
        return send(*reports)
    signal.signal(signal.SIGHUP, lambda *_: send(*reports))
link.send = send_only_when_called_off
"""


def test_a_rank_whose_start_has_not_been_heard_of_saves_at_a_stop(xkernel):
    (xkernel.folder / "unheard").mkdir()
    (xkernel.folder / "unheard" / "sitecustomize.py").write_text(LATE_REPORT)
    cell = xkernel.start(f"%%distributed nprocs=1 pull=x env=PYTHONPATH=unheard\nx = 7\n{READY}\nwhile True: pass")
    cell.until_shown("ready")
    xkernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt" and "saved `x`" in cell.text, cell.text
    xkernel.ok("%distributed recover")
    assert xkernel.value("x") == 7


def test_an_interrupt_during_start_up_leaves_nothing(kernel):
    cell = kernel.start("%%distributed nprocs=8 grace=600\nimport time\ntime.sleep(600)")
    wait_until(kernel.leftovers)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    assert kernel.leftovers() == []
    kernel.ok("%%distributed nprocs=2\npass")


WITH_CHILDREN = f"""
    %%distributed nprocs=2
    import multiprocessing, subprocess, time
    subprocess.Popen(["sleep", "600"])
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], start_new_session=True)
    lock = multiprocessing.get_context("spawn").Lock()
    open(f"semaphore{{rank}}", "w").write(lock._semlock.name[1:])
    {READY}
"""


def test_children_end_with_the_cell_and_do_not_keep_it_busy(kernel):
    assert kernel.start(WITH_CHILDREN).finish().status == "ok"
    assert kernel.leftovers() == []


@pytest.mark.parametrize("ending", ["kill", "shutdown", "restart"])
def test_nothing_outlives_the_kernel(own_kernel, ending):
    kernel = own_kernel
    kernel.ok("%%distributed nprocs=1 group=idle\npass")
    kernel.start(WITH_CHILDREN + "    time.sleep(600)").until_shown("ready", 2)
    started = [process.pid for process in kernel.processes()]
    assert len(started) >= 12
    if ending == "kill":
        os.kill(kernel.pid, signal.SIGKILL)
    else:
        getattr(kernel.manager, f"{ending}_kernel")()
    wait_until(lambda: all(map(is_gone, started)) and not list(kernel.temp.glob("xdist-*")))
    assert not os.path.exists("/dev/shm/sem." + (kernel.folder / "semaphore0").read_text())


def test_the_kernel_and_its_ranks_end_with_a_killed_server():
    script = (
        "from tests.support.kernel import *; k = Kernel(); k.ok('%%distributed nprocs=1 group=g\\npass'); "
        "print(k.pid, *k.rank_pids(), k.root, sep=',', flush=True); os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as server:
        *pids, root = server.stdout.readline().strip().split(",")
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids))
    shutil.rmtree(root, ignore_errors=True)
    assert len(pids) == 2


@pytest.mark.parametrize("generation", [1, 2], ids=["agent", "guard"])
def test_a_killed_agent_ends_the_cell_and_its_ranks(xkernel, generation):
    cell = xkernel.start(WITH_CHILDREN + "    import os; print(os.getpid()); time.sleep(600)").until(
        lambda cell: len(cell.lines) == 4
    )
    agents = [one for one in xkernel.processes() if has_in_command(one, "agent local")]
    sorted(agents, key=lambda one: -len(one.parents()))[generation - 1].kill()
    assert cell.finish().ename == "RankError" and "agent" in cell.text and "SIGKILL" in cell.text
    wait_until(lambda: xkernel.leftovers() == [])


def test_a_rank_dies_with_its_keeper(xkernel):
    cell = xkernel.start("%%distributed nprocs=1\nimport os, time\nprint('under', os.getppid())\ntime.sleep(600)")
    os.kill(int(cell.until_shown("under").out.split()[-1]), signal.SIGKILL)
    assert cell.finish().ename == "RankError" and "rank 0 died of SIGKILL" in cell.text


def test_a_cgroups_counters_confirm_running_out_of_memory_and_refuse_large_data():
    with Kernel(prefix=WITH_500_MB) as kernel:
        kernel.fails(
            """
            %%distributed nprocs=1
            import os, pathlib
            for name in ("memory.events", "memory/memory.oom_control"):
                pathlib.Path("/sys/fs/cgroup", name).write_text("oom_kill 1")
            os.kill(os.getpid(), 9)
        """,
            "RankError",
            "SIGKILL",
            "cgroup's counters confirm",
        )
        kernel.ok("import numpy; data = numpy.zeros(600_000_000, 'u1')")
        kernel.fails("%%distributed nprocs=1\ndata.sum()", "UsageError", "`data`", "memory is free")
