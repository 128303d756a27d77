"""Ordinary cells. Each test also runs on ipykernel, which is the oracle."""

import re
import time

import psutil
import pytest

from ..support.debugger import Debugger
from ..support.kernel import wait_until


# ipykernel acts on an interrupt of an await only when its loop next wakes.
@pytest.mark.parametrize(
    "work", ["time.sleep(600)", "while True: pass", "while True: print('more')", "while True: await asyncio.sleep(0.1)"]
)
def test_an_interrupt_keeps_the_kernel_and_its_variables(kernel, work):
    cell = kernel.start(f"import asyncio, time\nkept = 1\nprint('ready', flush=True)\n{work}").until_shown("ready")
    kernel.interrupt()
    # ipykernel sleeps through a signal that comes between Python's last check and the system call.
    while kernel.name == "ipykernel" and not cell.idle:
        again_at = time.monotonic() + 5
        if not cell.until(lambda cell, again_at=again_at: cell.idle or time.monotonic() > again_at).idle:
            kernel.interrupt()
    assert cell.finish(20).ename in ("KeyboardInterrupt", "CancelledError")
    assert kernel.value("kept") == 1


@pytest.mark.parametrize(
    ("magic", "work"),
    [
        ("", "time.sleep(600)"),
        ("", "await asyncio.sleep(600)"),
        ("", "input()"),
        ("%%distributed nprocs=1 group=g", "time.sleep(600)"),
    ],
)
def test_an_interrupt_that_misses_the_blocking_call_still_ends_it(xkernel, magic, work):
    # One that another thread takes has the same effect as one that comes just before the call.
    code = f"""
        {magic}
        import asyncio, os, signal, threading, time
        def interrupt_this_thread():
            while not any(name in open(f"/proc/{{os.getpid()}}/wchan").read() for name in ("nanosleep", "poll")):
                time.sleep(0.01)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        threading.Thread(target=interrupt_this_thread).start()
        {work}
    """
    cell = xkernel.start(code, allow_stdin=True)
    if work == "input()":
        xkernel.prompt()
    assert re.search("KeyboardInterrupt|CancelledError", cell.finish(20).text)


def test_further_interrupts_while_ipython_notes_the_first_do_not_hide_it(xkernel):
    code = """
        import signal, IPython.core.interactiveshell as module
        def interrupt_on_setting(self, name, value):
            if isinstance(value, KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            vars(self)[name] = value
        # The signals then land in IPython's own file.
        interrupt_on_setting.__code__ = interrupt_on_setting.__code__.replace(co_filename=module.__file__)
        module.ExecutionResult.__setattr__ = interrupt_on_setting
        raise KeyboardInterrupt
    """
    cell = xkernel.run(code)
    xkernel.ok("del module.ExecutionResult.__setattr__")
    assert cell.ename == "KeyboardInterrupt"


def test_a_second_interrupt_in_a_look_at_the_modules_leaves_nothing_held(kernel):
    kernel.fails(
        """
        import functools, json, sys
        json.setting = 1
        def interrupt_in(function, frame, *_):
            if frame.f_code.co_name == function and frame.f_back.f_code.co_qualname == "Tracker.edits":
                raise KeyboardInterrupt
        # A hook that has raised is removed, so each interrupt needs its own.
        sys.settrace(functools.partial(interrupt_in, "_judge"))
        sys.setprofile(functools.partial(interrupt_in, "__exit__"))
        get_ipython().run_cell_magic("distributed", "nprocs=1", "json.setting")
        """,
        "KeyboardInterrupt",
    )
    assert kernel.value("sys.setprofile(None) or __import__('gc').isenabled()")
    kernel.ok("%%distributed nprocs=1\npass")


def test_an_interrupt_of_an_idle_kernel_does_nothing(kernel):
    kernel.ok("import os; kept = 1")
    wait_until(lambda: psutil.Process(kernel.pid).status() == psutil.STATUS_SLEEPING)
    kernel.interrupt()
    assert kernel.value("kept, os.getpid()") == (1, kernel.pid)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        pytest.param("for n in range(100_000): print(n)", "".join(f"{n}\n" for n in range(100_000)), id="fast loop"),
        (
            (
                "import os\n"
                "if (pid := os.fork()) == 0:\n"
                "    print('child', flush=True); os._exit(0)\n"
                "assert os.waitpid(pid, 0)[1] == 0"
            ),
            "child\n",
        ),
        ("import os; os.write(1, b'raw\\n');", "raw\n"),
        (
            "import sys; print(sys.stdout.encoding.lower(), sys.stdout.write('abc'), sys.stdout.isatty())",
            "abcutf-8 3 False\n",
        ),
        ("import asyncio; print(await asyncio.sleep(0, 'awaited'))", "awaited\n"),
        ("!echo shell", "shell\r\n"),
        ("import subprocess, sys; print(subprocess.getoutput(f'{sys.executable} -c \"print(1)\"'))", "1\n"),
    ],
)
def test_what_a_cell_prints_arrives(kernel, code, expected):
    # ipykernel's descriptor output can come after the cell is idle.
    cell = kernel.ok(code).until(lambda cell: len(cell.out) >= len(expected))
    assert cell.out == expected


def test_a_lone_surrogate_prints_as_the_replacement_character(xkernel):
    # ipykernel fails to send this line, so it cannot be the oracle.
    assert xkernel.ok("print('a\\ud800b')").out == "a\ufffdb\n"


def test_threads_print_under_the_cell_and_while_idle(kernel):
    cell = kernel.ok("""
        import os, threading, time
        def count(name):
            for n in range(100):
                print(f"{name} {n}\\n", end="")
        def later():
            while not os.path.exists("go"):
                time.sleep(0.01)
            print("idle", flush=True)
        threads = [threading.Thread(target=count, args=[name]) for name in "abcd"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        threading.Thread(target=later).start();
    """)
    assert len(set(cell.lines)) == 400
    (kernel.folder / "go").touch()
    cell.until(lambda cell: cell.out.endswith("idle\n"))


def test_native_code_that_writes_much_with_the_gil_held_does_not_deadlock(xkernel):
    cell = xkernel.ok(
        "import ctypes; ctypes.PyDLL(None).write(1, b'x' * 3_000_000, 3_000_000); ctypes.PyDLL(None).printf(b'!');"
    )
    assert cell.out == "x" * 3_000_000 + "!"


def test_errors_have_their_plain_name(kernel):
    assert kernel.fails("1 / 0", "ZeroDivisionError", "division by zero").reply["evalue"] == "division by zero"
    kernel.fails("x = (", "SyntaxError")
    kernel.fails("%nothing", "UsageError", "not found")
    kernel.fails("raise SystemExit(2)", "SystemExit")


@pytest.mark.parametrize("first", ["print('a')", "print('a', end='', flush=True); print()"])
def test_text_and_displays_keep_their_order(kernel, first):
    assert kernel.ok(f"{first}; display('b'); print('c'); 'd'").saved_text == "a\n'b'\nc\n'd'\n"


def test_widgets_and_plots_need_no_magic(kernel):
    assert (
        "application/vnd.jupyter.widget-view+json"
        in kernel.ok("from tqdm.auto import tqdm; list(tqdm(range(3)));").saved[0]
    )
    assert (
        sum("image/png" in data for data in kernel.ok("import matplotlib.pyplot as plt; plt.plot([1, 2]);").saved) == 1
    )


def test_a_buttons_output_has_the_click_as_its_parent(kernel):
    kernel.ok("""
        import ipywidgets
        button, area = ipywidgets.Button(), ipywidgets.Output()
        button.on_click(area.capture()(lambda _: print("clicked")))
    """)
    click = kernel.client.session.msg(
        "comm_msg",
        {"comm_id": kernel.value("button.model_id"), "data": {"method": "custom", "content": {"event": "click"}}},
    )
    kernel.client.shell_channel.send(click)
    event = kernel.watch(click["msg_id"]).until(lambda event: event.idle)
    captures, *pieces, releases = event.of_type("stream", "comm_msg")
    assert (captures["data"]["state"]["msg_id"], releases["data"]["state"]["msg_id"]) == (click["msg_id"], "")
    assert "".join(piece["text"] for piece in pieces) == "clicked\n"


def test_input_asks_the_front_end(kernel):
    cell = kernel.start("import getpass; print(input('name? '), getpass.getpass())", allow_stdin=True)
    assert kernel.prompt() == {"prompt": "name? ", "password": False}
    kernel.client.input("é")
    assert kernel.prompt()["password"]
    kernel.client.input("secret")
    assert cell.finish().out == "é secret\n"
    kernel.fails("input()", "StdinNotImplementedError")
    cell = kernel.start("input()", allow_stdin=True)
    kernel.prompt()
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"


def test_logging_and_common_magics(kernel):
    assert kernel.ok("import logging; logging.getLogger('mine').warning('careful')").err == "careful\n"
    assert "Wall time" in kernel.ok("%%time\nx = 1").out
    assert "Name: cloudpickle" in kernel.ok("%pip show cloudpickle").out
    assert kernel.ok("%%capture caught\nprint('plain')").text == "" and kernel.value("caught.stdout") == "plain\n"
    kernel.ok("%%capture caught\n%%distributed nprocs=1\nprint('rank')")
    assert kernel.value("caught.stdout") == "[rank 0] rank\n"


def test_autoreload(own_kernel):
    module = own_kernel.folder / "edited.py"
    module.write_text("def version():\n    return 1\n")
    own_kernel.ok("%load_ext autoreload\n%autoreload 2\nfrom edited import version")
    module.write_text("def version():\n    return 22\n")
    own_kernel.ok("import os; os.utime('edited.py', (2e9, 2e9))")
    assert own_kernel.ok("print(version())").out == "22\n"
    assert own_kernel.ok("%%distributed nprocs=1\nprint(version())").out == "[rank 0] 22\n"


def test_asyncio_tasks_and_context_variables_go_on_between_cells(kernel):
    kernel.ok("""
        import asyncio, decimal, os
        async def answer():
            while not os.path.exists("question"):
                await asyncio.sleep(0.01)
            open("answer", "w").close()
        task = asyncio.create_task(answer())
    """)
    (kernel.folder / "question").touch()
    wait_until((kernel.folder / "answer").exists)
    kernel.ok("decimal.setcontext(decimal.Context(prec=3))")
    kernel.ok("assert decimal.getcontext().prec == 3 and task.done()")


@pytest.mark.parametrize("is_defined_first", [False, True])
def test_the_debugger_stops_at_a_breakpoint_and_shows_variables(own_kernel, is_defined_first):
    kernel, code = own_kernel, "def f(a):\n    b = a + 1\n    return b\nf(41)"
    kernel.ok(code if is_defined_first else "")
    debugger = Debugger(kernel)
    path = debugger.break_at(code, 3)
    debugger.ask("configurationDone")
    cell = kernel.start("f(41)" if is_defined_first else code)
    thread = debugger.stopped(1)[0]
    frame = debugger.frames(thread)[0]
    assert (frame["line"], debugger.variables(frame)) == (3, {"a": "41", "b": "42"})
    assert frame["source"]["path"] == path
    debugger.ask("continue", threadId=thread)
    assert cell.finish().status == "ok"
    assert kernel.ok("%%distributed nprocs=1\nprint(f.__name__)").out == "[rank 0] f\n"


def test_shutting_down_runs_atexit_handlers_and_exits_cleanly(own_kernel):
    own_kernel.ok("import atexit, pathlib; atexit.register(pathlib.Path('ended').touch)")
    process = own_kernel.manager.provisioner.process
    own_kernel.manager.shutdown_kernel()
    assert process.returncode == 0 and [path.name for path in own_kernel.folder.iterdir()] == ["ended"]


def test_a_display_may_hold_numpy_numbers(kernel):
    cell = kernel.ok("import numpy; display({'application/json': {'a': numpy.int64(1)}}, raw=True)")
    assert cell.saved == [{"application/json": {"a": 1}}]


def test_a_comm_takes_any_buffer(kernel):
    cell = kernel.ok("""
        import array, ipywidgets, numpy
        ipywidgets.Button().send({}, buffers=[bytearray(b"ab"), array.array("B", b"c"), numpy.full(2, 100, "u1")])
    """)
    assert [bytes(one) for message in cell.messages for one in message["buffers"]] == [b"ab", b"c", b"dd"]
