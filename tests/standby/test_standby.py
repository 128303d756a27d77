"""Standby ranks change when a cell runs, and never what it computes."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from ..support.kernel import MOCKS, Kernel, is_gone, wait_until

# It stands for an installed framework: it reads its surroundings once, when it is imported.
PROBE = """
import os, random, sys
mode, folder, arguments, draw = os.environ.get("MODE"), os.getcwd(), sys.argv[1:], random.random()
try:
    from plugin import name as plugin
except ImportError:
    plugin = None
print("importing probe")
"""
CELL = """
%%distributed nprocs=2 gather=seen,draws {options}
{first}
import probe
import local
seen, draws = (probe.mode, probe.folder, probe.arguments, probe.plugin, local.value, world_size), probe.draw
"""


@pytest.fixture
def kernel(tmp_path):
    packages = tmp_path / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "probe.py").write_text(PROBE)
    (packages / "setter.py").write_text("import os; os.environ['MODE'] = 'set'")
    with Kernel(environment={"PYTHONUSERBASE": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}) as kernel:
        (kernel.folder / "local.py").write_text("value = 1")
        kernel.packages = packages
        yield kernel


def run(kernel, options="", first=""):
    cell = kernel.ok(
        CELL.format(options=options, first=first).replace("nprocs=2", "" if "nprocs" in options else "nprocs=2")
    )
    return cell.lines, kernel.value("seen")


def standby_pids(kernel, seconds=10):
    return [
        int(pid)
        for pid in wait_until(
            lambda: re.fullmatch(
                r"(?s).*pid (\d+)[^\n]*ready\n.*pid (\d+)[^\n]*ready.*", kernel.ok("%distributed status").out
            ),
            seconds,
        ).groups()
    ]


def test_the_next_cell_takes_the_standby_ranks_and_their_held_output(kernel):
    cold = run(kernel)
    draws = kernel.value("draws")
    waiting = standby_pids(kernel)
    assert run(kernel, first="# edited") == cold and cold[0] == ["[rank 0] importing probe", "[rank 1] importing probe"]
    assert kernel.rank_pids() == waiting
    assert len({*draws, *kernel.value("draws")}) == 4
    waiting = standby_pids(kernel)
    run(kernel, "standby=off")
    assert all(map(is_gone, waiting)) and kernel.leftovers() == []


CHANGES = {
    "environment": lambda kernel, _: kernel.ok("import os; os.environ['MODE'] = 'new'") and {},
    "chdir": lambda kernel, _: kernel.ok("import os, sys; sys.path.append(os.getcwd()); os.chdir('..')") and {},
    "edited module": lambda kernel, _: (kernel.folder / "local.py").write_text("value = 22") and {},
    "new package": lambda kernel, _: (kernel.packages / "plugin.py").write_text("name = 'installed'") and {},
    "new local module": lambda kernel, _: (kernel.folder / "plugin.py").write_text("name = 'local'") and {},
    "nprocs": lambda *_: {"options": "nprocs=3"},
    "env option": lambda *_: {"options": "env=MODE=option"},
    "args": lambda *_: {"options": "args=-v"},
    "package before imports": lambda *_: {"first": "import setter"},
    "variable before imports": lambda *_: {"first": "import os; os.environ['MODE'] = 'early'"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cell_behaves_the_same_with_and_without_standby(kernel, change):
    before = run(kernel)
    edit = {"options": "", **CHANGES[change](kernel, standby_pids(kernel))}
    with_standby = run(kernel, **edit)
    assert with_standby == run(kernel, **{**edit, "options": edit["options"] + " standby=off"}) != before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_rank_that_was_killed_or_stopped_is_not_used(kernel, number):
    cold = run(kernel)
    victim = standby_pids(kernel)[1]
    os.kill(victim, number)
    assert run(kernel) == cold and victim not in kernel.rank_pids()


def test_ranks_whose_import_reaches_the_users_code_are_dropped(kernel):
    (kernel.folder / "plugin.py").write_text("name = 'first'")
    run(kernel)
    wait_until(lambda: kernel.leftovers() == [])
    (kernel.folder / "plugin.py").write_text("name = 'second'")
    assert run(kernel)[1][0][3] == "second"


def test_a_sweep_takes_standby_processes(kernel):
    kernel.ok("items = range(5)")
    sweep = "%%distributed nprocs=2 each=items as=item gather=draw\nimport probe\ndraw = probe.draw"
    kernel.ok(sweep)
    waiting = standby_pids(kernel)
    assert kernel.ok(sweep).lines == [f"[trial {index}] importing probe" for index in range(5)]
    assert kernel.rank_pids()[:2] == waiting and len(set(kernel.value("draw"))) == 5


def test_unused_standby_ranks_expire():
    with Kernel(environment={"XEUS_DISTRIBUTED_STANDBY_SECONDS": "1"}) as kernel:
        kernel.ok("%%distributed nprocs=1\nimport psutil")
        assert kernel.leftovers() != []
        wait_until(lambda: kernel.leftovers() == [])


def test_ranks_whose_import_takes_a_gpu_context_are_dropped(kernel):
    (kernel.packages / "plugin.py").write_text(
        f"import ctypes; name = bool(ctypes.CDLL({str(MOCKS / 'libcuda.so.1')!r}))"
    )
    cold = run(kernel)
    wait_until(lambda: kernel.leftovers() == [])
    assert run(kernel) == cold


def test_ranks_whose_import_takes_jaxs_devices_are_dropped(kernel):
    (kernel.packages / "computes.py").write_text("import jax; one = jax.numpy.ones(1)")
    kernel.ok("%%distributed nprocs=1\nimport computes")
    wait_until(lambda: kernel.leftovers() == [], 60)
    kernel.ok("%%distributed nprocs=2\nimport jax")
    assert standby_pids(kernel, 60)


def why_cold(kernel):
    return "".join(re.findall("started cold: (.*)", kernel.ok("%distributed status").out))


def test_stale_ranks_are_replaced_after_a_plain_cell_and_status_says_why_a_cell_started_cold(kernel):
    run(kernel)
    assert "nothing had shown" in why_cold(kernel)
    stale = standby_pids(kernel)
    kernel.ok("import os")
    assert standby_pids(kernel) == stale
    kernel.ok("os.environ['MODE'] = 'new'")
    waiting = standby_pids(kernel)
    assert run(kernel)[1][0][0] == "new" and kernel.rank_pids() == waiting != stale and why_cold(kernel) == ""
    run(kernel, "env=MODE=option")
    assert "the variable MODE" in why_cold(kernel)
    kernel.ok("%distributed stop")
    kernel.ok("os.environ['MODE'] = 'newer'")
    assert kernel.leftovers() == []


def test_ranks_import_what_is_behind_the_users_modules_unless_code_comes_first(kernel):
    (package := kernel.folder / "project").mkdir()
    (package / "__init__.py").write_text("from .inner import value")
    (package / "inner.py").write_text('"""Text."""\nimport probe\nvalue = 1, probe.mode')
    code = "%%distributed nprocs=2 pull=value\nfrom project import value"
    kernel.ok(code)
    waiting = standby_pids(kernel)
    (package / "inner.py").write_text("import probe\nvalue = 2, probe.mode")
    kernel.ok(code)
    assert kernel.rank_pids() == waiting and kernel.value("value") == (2, None)
    standby_pids(kernel)
    (package / "inner.py").write_text("import os\nos.environ['MODE'] = 'early'\nimport probe\nvalue = 3, probe.mode")
    kernel.ok(code)
    assert kernel.value("value") == (3, "early") and "does not begin with the imports" in why_cold(kernel)


def save_notebook(kernel, code):
    (kernel.folder / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": [code]}]}))


@pytest.mark.parametrize("sign", ["defaults", "file"])
def test_the_first_cell_finds_ranks_only_if_something_shows_that_it_is_coming(kernel, sign):
    code = f"%%distributed {'nprocs=2' * (sign == 'file')} gather=name\nname = train()"
    (kernel.packages / "peft.py").write_text("class Config: pass")
    kernel.ok("import os, psutil\nfrom peft import Config\ndef train():\n    return Config.__name__")
    assert kernel.leftovers() == []
    save_notebook(kernel, code)
    kernel.ok("os.environ['JPY_SESSION_NAME'] = 'a.ipynb'" if sign == "file" else "%distributed config nprocs=2")
    waiting = standby_pids(kernel)
    kernel.ok(code)
    assert kernel.rank_pids() == waiting and kernel.value("name") == ["Config"] * 2


def test_no_ranks_wait_for_a_first_cell_that_cannot_take_them(kernel):
    (kernel.packages / "peft.py").touch()
    save_notebook(kernel, "%%distributed nprocs=2 background=train\nimport peft")
    kernel.ok("import os, peft; os.environ['JPY_SESSION_NAME'] = 'a.ipynb'")
    # The guess is made after a cell, so it has been acted on by the end of the next.
    kernel.ok("pass")
    assert kernel.leftovers() == []
    save_notebook(kernel, "%%distributed nprocs=2\nimport peft")
    kernel.ok("pass")
    assert standby_pids(kernel)


def test_ranks_get_ready_beside_a_long_cell_and_the_rerun_has_its_usual_priority(kernel):
    code = """
        %%distributed nprocs=2 gather=seen
        import probe
        import os, sys, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        seen = open("/proc/self/oom_score_adj").read(), os.nice(0), len(sys.meta_path), len(os.environ)
    """

    def first_to_be_killed():
        return [one.pid for one in kernel.processes() if _score(one.pid) == "1000"]

    cell = kernel.start(code)
    wait_until(lambda: len(first_to_be_killed()) == 2, 60)
    waiting = first_to_be_killed()
    (kernel.folder / "go").touch()
    assert cell.finish().lines == ["[rank 0] importing probe", "[rank 1] importing probe"]
    cold = kernel.value("seen")
    assert kernel.ok(code).lines == cell.lines
    assert sorted(kernel.rank_pids()) == waiting and kernel.value("seen") == cold


def _score(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/oom_score_adj").read_text().strip()


@pytest.mark.parametrize("where", ["sent", "before the import", "after the import"])
def test_a_cold_ranks_quick_imports_hide_none_of_the_users_garbage(kernel, where):
    make = """
        class Noisy:
            def __del__(self):
                print("destroyed")
        noisy = Noisy()
        noisy.itself = noisy
    """
    if where == "sent":
        kernel.ok(make)
    cell = kernel.ok(f"""
        %%distributed nprocs=1 standby=off
        {make if where == "before the import" else ""}
        import gc, probe
        {make if where == "after the import" else ""}
        print(gc.isenabled(), noisy is noisy.itself)
    """)
    assert cell.out.splitlines() == [f"[rank 0] {text}" for text in ("importing probe", "True True", "destroyed")]


def test_a_package_that_the_notebook_lacks_is_imported_after_its_seed(kernel):
    code = "%%distributed nprocs=2 gather=draw\nimport psutil, probe\ndraw = probe.draw"
    kernel.ok("import psutil, random; random.seed(0)")
    kernel.ok(code)
    waiting = standby_pids(kernel)
    kernel.ok("random.seed(0)")
    kernel.ok(code)
    assert kernel.rank_pids() == waiting and kernel.value("draw") == [kernel.value("random.Random(0).random()")] * 2


def test_files_that_imports_have_opened_are_flushed(kernel):
    (kernel.packages / "logbook.py").write_text("file = open('installed', 'a')")
    (kernel.folder / "mine.py").write_text("file = open('own', 'a')")
    code = "%%distributed nprocs=2\nimport logbook, mine\nlogbook.file.write('x'), mine.file.write('x')"
    kernel.ok(code)
    standby_pids(kernel)
    kernel.ok(code)
    kernel.ok("import mine")
    kernel.ok(code)
    assert [(kernel.folder / name).read_text() for name in ("installed", "own")] == ["x" * 6] * 2


def test_guessing_the_first_cell_runs_none_of_the_users_code(kernel):
    (kernel.packages / "peft.py").touch()
    kernel.ok("%distributed config nprocs=2")
    cell = kernel.ok("""
        import peft
        class Lazy:
            @property
            def __class__(self):
                print("loaded")
        data = Lazy()
    """)
    assert cell.out == "" and standby_pids(kernel)


def test_a_cell_may_remove_the_notebooks_directory(kernel):
    kernel.ok("import os; os.mkdir('gone'); os.chdir('gone')")
    kernel.ok("%%distributed nprocs=1 pull=done\nimport os, probe\ndone = os.rmdir(os.getcwd()) is None")
    assert kernel.value("done")


def test_beside_a_cell_on_gpus_only_imports_that_are_known_to_take_none_are_run():
    code = """
        %%distributed nprocs=2 gather=others
        import psutil, time
        time.sleep(7)
        kernel = next(one for one in psutil.Process().parents() if one.pid == kernel_pid)
        others = sum("boot.py" in str(one.cmdline()) for one in kernel.children(recursive=True)) - world_size
        time.sleep(0.5)
    """
    with Kernel(environment={"LD_PRELOAD": str(MOCKS / "libnvidia-ml.so.1"), "MOCK_GPUS": "aa"}) as kernel:
        kernel.ok("import os; kernel_pid = os.getpid()")
        kernel.ok(code)
        assert kernel.value("others") == [0, 0]
        standby_pids(kernel)
        kernel.ok(code)
        assert kernel.value("others") == [2, 2]
