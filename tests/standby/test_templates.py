"""Templates change when a cell runs, and never what it computes."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from ..support.kernel import MOCKS, Kernel, is_gone, is_rank, is_template, wait_until

# It stands for an installed framework: it reads its surroundings once, when it is imported.
PROBE = """
import os, sys
mode, folder, arguments, rank = os.environ.get("MODE"), os.getcwd(), sys.argv[1:], os.environ.get("RANK")
imported_in, calls = os.getpid(), []
try:
    from plugin import name as plugin
except ImportError:
    plugin = None
print("importing probe")
"""
CELL = """
%%distributed nprocs=2 gather=seen,importer,is_fork {options}
{first}
import probe
import local, os
probe.calls.append(rank)
seen = probe.mode, probe.folder, probe.arguments, probe.plugin, local.value, world_size, probe.rank, probe.calls
importer, is_fork = probe.imported_in, probe.imported_in != os.getpid()
"""


@pytest.fixture
def kernel(tmp_path):
    packages = tmp_path / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "probe.py").write_text(PROBE)
    (packages / "setter.py").write_text("import os; os.environ['MODE'] = 'set'")
    variables = {"PYTHONUSERBASE": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1", "MOCK_CUDA_NEEDS_INIT": "1"}
    with Kernel(environment=variables) as kernel:
        (kernel.folder / "local.py").write_text("value = 1")
        kernel.packages = packages
        yield kernel
        kernel.ok("%distributed stop")
        wait_until(lambda: kernel.leftovers() == [] and templates_of(kernel) == [])


def run(kernel, options="", first=""):
    cell = kernel.ok(
        CELL.format(options=options, first=first).replace("nprocs=2", "" if "nprocs" in options else "nprocs=2")
    )
    return cell.lines, kernel.value("seen")


def status(kernel):
    return kernel.ok("%distributed status").out


def why_cold(kernel):
    return "".join(re.findall("started cold: (.*)", status(kernel)))


def templates_of(kernel):
    return [one for one in kernel.processes() if is_template(one)]


def ready_templates(kernel, seconds=30):
    def pids():
        found = re.findall(r"pid (\d+) .* (\w+)\n", status(kernel))[:2]
        return [int(pid) for pid, _ in found] if [word for _, word in found] == ["ready"] * 2 else None

    return wait_until(pids, seconds)


def test_cells_are_forks_of_one_import_and_keep_nothing_of_each_other(kernel):
    cold = run(kernel, "standby=off")
    assert templates_of(kernel) == [] and kernel.value("is_fork") == [False] * 2
    assert cold[0] == ["[rank 0] importing probe", "[rank 1] importing probe"] and cold[1][1][6:] == ("1", [1])
    assert run(kernel) == cold and "nothing had shown" in why_cold(kernel)
    importer = kernel.value("importer")
    assert run(kernel, first="# edited") == run(kernel, "group=g") == run(kernel, "restarts=1") == cold
    assert kernel.value("importer, is_fork") == (importer, [True] * 2) and why_cold(kernel) == ""


def test_a_fork_has_the_surroundings_of_a_cold_rank(kernel):
    def surroundings(options):
        kernel.ok(f"""
            %%distributed nprocs=1 pull=seen {options}
            import probe, os, resource, signal, sys, threading, traceback
            of_run = ("MASTER_PORT", "XEUS_DISTRIBUTED_SECOND_PORT", "TORCHELASTIC_RUN_ID")
            seen = (
                {{name: name in of_run or value for name, value in os.environ.items()}},
                sorted(os.listdir("/proc/self/fd")),
                [one for one in open("/proc/self/status") if one.startswith(("Name", "SigB", "SigI", "SigC", "Thr"))],
                os.getsid(0) == os.getpid(), resource.getrlimit(resource.RLIMIT_NOFILE), sys.stdin.read(),
                len(traceback.extract_stack()), threading.current_thread() is threading.main_thread(),
            )
        """)
        return kernel.value("seen")

    assert surroundings("") == surroundings("standby=off")


def edit_in_place(kernel):
    (kernel.packages / "probe.py").write_text(PROBE + "mode = 'edited'")


CHANGES = {
    "environment": lambda kernel: kernel.ok("import os; os.environ['MODE'] = 'new'") and {},
    "chdir": lambda kernel: kernel.ok("import os, sys; sys.path.append(os.getcwd()); os.chdir('..')") and {},
    "edited module": lambda kernel: (kernel.folder / "local.py").write_text("value = 22") and {},
    "edited package": lambda kernel: edit_in_place(kernel) or {},
    "new package": lambda kernel: (kernel.packages / "plugin.py").write_text("name = 'installed'") and {},
    "new local module": lambda kernel: (kernel.folder / "plugin.py").write_text("name = 'local'") and {},
    "nprocs": lambda _: {"options": "nprocs=3"},
    "env option": lambda _: {"options": "env=MODE=option"},
    "args": lambda _: {"options": "args=-v"},
    "package before imports": lambda _: {"first": "import setter"},
    "variable before imports": lambda _: {"first": "import os; os.environ['MODE'] = 'early'"},
}


@pytest.mark.parametrize(
    ("change", "in_notebook"),
    [(one, False) for one in CHANGES]
    + [(one, True) for one in ("edited package", "new package", "variable before imports")],
)
def test_a_cell_computes_the_same_forked_and_cold(kernel, change, in_notebook):
    kernel.ok("import probe" if in_notebook else "pass")
    before = run(kernel)[1]
    ready_templates(kernel)
    edit = {"options": "", **CHANGES[change](kernel)}
    forked = run(kernel, **edit)[1]
    assert forked == run(kernel, **{**edit, "options": edit["options"] + " standby=off"})[1] != before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_template_that_was_killed_or_stopped_is_replaced(kernel, number):
    first = run(kernel)
    os.kill(victim := ready_templates(kernel)[1], number)
    wait_until(lambda: is_gone(victim) or psutil.Process(victim).status() == psutil.STATUS_STOPPED)
    assert run(kernel) == first and victim not in ready_templates(kernel)


def test_a_stopped_layer_or_keeper_holds_up_no_cell(kernel):
    first = run(kernel)
    layer = psutil.Process(kernel.value("importer[0]"))
    assert layer.ppid() != kernel.pid
    layer.suspend()
    assert run(kernel) == first
    cell = kernel.start(
        "%%distributed nprocs=2\nimport probe, os, time\nprint('keeper', os.getppid())\ntime.sleep(600)"
    )
    for line in cell.until_shown("keeper", 2).lines:
        if "keeper" in line:
            psutil.Process(int(line.split()[-1])).suspend()
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"


def test_running_ranks_outlive_their_templates(kernel):
    run(kernel, "group=g")
    for one in templates_of(kernel):
        one.kill() if one.is_running() and not is_gone(one.pid) and one.ppid() == kernel.pid else None
    wait_until(lambda: templates_of(kernel) == [])
    assert run(kernel, "group=g")[1][1][7] == [1, 1]


def test_a_template_that_dies_during_an_import_costs_only_time(kernel):
    (kernel.packages / "slow.py").write_text(
        "import os, time\nopen(f'in-{os.getpid()}', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    cell = kernel.start("%%distributed nprocs=1 pull=done\nimport slow\ndone = True")
    wait_until(lambda: list(kernel.folder.glob("in-*")))
    next(one for one in templates_of(kernel) if one.ppid() == kernel.pid).kill()
    (kernel.folder / "go").touch()
    assert cell.finish().status == "ok" and kernel.value("done")


def test_a_stop_ends_an_import_that_hangs(kernel):
    (kernel.packages / "stuck.py").write_text("import time\nopen('in', 'w').close()\ntime.sleep(600)")
    cell = kernel.start("%%distributed nprocs=1\nimport stuck")
    wait_until((kernel.folder / "in").exists)
    kernel.interrupt()
    assert cell.finish(20).ename == "KeyboardInterrupt"
    (kernel.packages / "stuck.py").write_text("")
    kernel.ok("%%distributed nprocs=1\nimport stuck")


CUDA = f"import ctypes; driver = ctypes.CDLL({str(MOCKS / 'libcuda.so.1')!r})"
# Each package, what must hold in a rank afterwards, and what `status` says.
UNSAFE = {
    "cuInit": (f"{CUDA}; driver.cuInit(0)", "unsafe.driver.cuInit(0) == 0", "starts the CUDA driver"),
    "thread": (
        "import queue, threading; given = queue.Queue(); threading.Thread(target=given.get, daemon=True).start()",
        "len([one for one in unsafe.threading.enumerate() if one.daemon and one.is_alive()]) == 1",
        "starts a thread",
    ),
    "file": ("file = open(__file__, 'rb', buffering=0)", "unsafe.file.read(4) == b'file'", "unsafe.py open"),
    "socket": (
        "import socket; one, other = socket.socketpair()",
        "unsafe.one.send(b'ab') and unsafe.other.recv(9, unsafe.socket.MSG_PEEK) == b'ab'",
        "keeps socket:",
    ),
    "lock": ("import multiprocessing; lock = multiprocessing.Lock()", "unsafe.lock.acquire(False)", "keeps a lock"),
    "folder": (
        "import atexit, os, tempfile; folder = tempfile.mkdtemp(); atexit.register(os.rmdir, folder)",
        "os.listdir(unsafe.folder) == []",
        "keeps a temporary file or folder",
    ),
    "seed": (
        "import random; random.seed(1)",
        "unsafe.random.random() == unsafe.random.Random(1).random()",
        "generator",
    ),
    "port": (
        "import os; port = os.environ.get('MASTER_PORT')",
        "unsafe.port == os.environ['MASTER_PORT']",
        "MASTER_PORT",
    ),
}


@pytest.mark.parametrize("where", ["cell", "notebook"])
@pytest.mark.parametrize("kind", UNSAFE)
def test_nothing_is_forked_after_an_import_that_a_fork_would_break(kernel, kind, where):
    source, holds, reason = UNSAFE[kind]
    (kernel.packages / "unsafe.py").write_text(source + "\nimport os; imported_in = os.getpid()")
    kernel.ok("import probe, unsafe" if where == "notebook" else "pass")
    for _ in range(3):
        kernel.ok(f"""
            %%distributed nprocs=2 state=off gather=is_fork
            import probe, unsafe, os
            assert {holds}
            assert unsafe.imported_in == os.getpid()
            is_fork = probe.imported_in != os.getpid()
        """)
    wait_until(lambda: re.search(f"`import unsafe` .*{reason}", status(kernel)))
    assert kernel.value("is_fork") == [True] * 2


def test_forks_share_a_folder_of_generated_modules_and_none_removes_it(kernel):
    (kernel.packages / "plugin.py").write_text(
        "import sys, tempfile\nfolder = tempfile.TemporaryDirectory()\nsys.path.append(name := folder.name)"
    )
    for _ in range(2):
        folders = [seen[3] for seen in run(kernel)[1]]
        assert kernel.value("is_fork") == [True] * 2 and all(map(os.path.isdir, folders))


def test_a_driver_that_is_only_loaded_is_no_obstacle(kernel):
    (kernel.packages / "plugin.py").write_text(f"{CUDA}; name = 'loaded'")
    run(kernel)
    assert kernel.value("is_fork") == [True] * 2


def test_no_process_waits_for_a_cell_while_it_holds_a_device(kernel):
    (kernel.packages / "plugin.py").write_text(f"{CUDA}; name = 'on the GPU'")
    kernel.ok("import os; del os.environ['MOCK_CUDA_NEEDS_INIT']")
    assert run(kernel) == run(kernel) and kernel.value("is_fork") == [False] * 2
    wait_until(lambda: "`import probe` takes a device" in status(kernel))
    wait_until(lambda: len(templates_of(kernel)) == 2)


@pytest.mark.parametrize("source", ["raise ValueError('broken')", "import os; os._exit(3)"])
def test_an_import_that_fails_does_so_in_the_cell(kernel, source):
    (kernel.packages / "broken.py").write_text(source)
    cold = kernel.fails("%%distributed nprocs=1 standby=off\nimport probe, broken", "RankError")
    forked = kernel.fails("%%distributed nprocs=1\nimport probe, broken", "RankError")
    assert (forked.reply["evalue"], forked.out) == (cold.reply["evalue"], cold.out)


def test_an_import_that_reaches_the_users_code_runs_in_each_rank(kernel):
    (kernel.folder / "plugin.py").write_text("name = 'first'")
    run(kernel)
    (kernel.folder / "plugin.py").write_text("name = 'second'")
    assert run(kernel)[1][0][3] == "second" and "imports your own module plugin" in status(kernel)


def test_unseeded_streams_differ_between_forks_and_seeded_ones_do_not(kernel):
    (kernel.packages / "streams.py").write_text(
        "import numpy.random, random, torch\n"
        "unseeded = [random, random.Random(), numpy.random, numpy.random.default_rng(), numpy.random.RandomState()]\n"
        "seeded = [random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)]\n"
        "import os; imported_in = os.getpid()"
    )
    kernel.ok("items = range(4)")
    kernel.ok("""
        %%distributed nprocs=1 each=items as=item gather=unseeded,seeded
        import streams, os
        assert streams.imported_in != os.getpid()
        unseeded = [float(one.random()) for one in streams.unseeded] + [streams.torch.rand(1).double().item()]
        seeded = [float(one.random()) for one in streams.seeded]
    """)
    unseeded, seeded = kernel.value("unseeded, seeded")
    assert len({one for trial in unseeded for one in trial}) == 24 and seeded == seeded[:1] * 4


def test_trials_restarts_calls_and_background_jobs_share_an_import(kernel):
    kernel.ok("items = range(5)")
    sweep = kernel.ok(
        "%%distributed nprocs=2 each=items as=item gather=importer\nimport probe\nimporter = probe.imported_in"
    )
    assert sweep.lines == [f"[trial {index}] importing probe" for index in range(5)]
    assert len(set(kernel.value("importer"))) == 2
    run(kernel)
    importer = kernel.value("importer")
    kernel.ok("""
        %%distributed nprocs=2 restarts=1 gather=importer
        import probe, os
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        importer = probe.imported_in
    """)
    assert kernel.value("importer") == importer
    kernel.ok("""
        %%distributed nprocs=2 background=job gather=importer
        import probe, os, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        importer = probe.imported_in
    """)
    ranks = list(filter(is_rank, kernel.processes()))
    assert len(ranks) == 2 and not set(ranks) & set(psutil.Process(kernel.pid).children(recursive=True))
    kernel.restart()
    (kernel.folder / "go").touch()
    kernel.ok("%distributed attach job")
    assert kernel.value("importer") == importer
    kernel.ok("""
        import probe, xeus_distributed
        where = xeus_distributed.distributed(nprocs=1)(lambda: (probe.imported_in, __import__("os").getpid()))
        first, second = where(), where()
        assert first[0] == second[0] and first[1] != second[1]
    """)


def test_unused_templates_expire_but_not_during_a_cell():
    with Kernel(environment={"XEUS_DISTRIBUTED_STANDBY_SECONDS": "1"}) as kernel:
        kernel.ok("%%distributed nprocs=1\nimport psutil, time\ntime.sleep(2.5)")
        assert "nothing had shown" in why_cold(kernel)
        kernel.ok("%%distributed nprocs=1\nimport psutil")
        assert why_cold(kernel) == "" and templates_of(kernel) != []
        wait_until(lambda: templates_of(kernel) == [])


def test_stale_templates_are_replaced_after_a_plain_cell_and_status_says_why_a_cell_started_cold(kernel):
    run(kernel)
    stale = ready_templates(kernel)
    kernel.ok("import os")
    assert ready_templates(kernel) == stale
    kernel.ok("os.environ['MODE'] = 'new'")
    assert ready_templates(kernel) != stale and all(map(is_gone, stale))
    assert run(kernel)[1][0][0] == "new" and why_cold(kernel) == ""
    run(kernel, "env=MODE=option")
    assert "the variable MODE" in why_cold(kernel)
    assert kernel.ok("%distributed stop").out == "Stopped the templates.\n"
    kernel.ok("os.environ['MODE'] = 'newer'")
    wait_until(lambda: templates_of(kernel) == [])


def test_templates_import_in_the_notebooks_order_however_the_cell_names_them(kernel):
    for name in ("first", "second", "third"):
        (kernel.packages / f"{name}.py").write_text(
            "import os, sys; imported_in, before = os.getpid(), {'first', 'second', 'third'} & sys.modules.keys()"
        )
    (kernel.folder / "mine.py").write_text("value = 1\nimport second")
    kernel.ok("import first\nimport mine\ndef load():\n    import third\nload()")
    kernel.ok("""
        %%distributed nprocs=2
        import third, second, first, os
        assert [len(one.before) for one in (first, second, third)] == [1, 2, 3]
        assert first.imported_in == third.imported_in != os.getpid()
    """)


def test_templates_import_what_is_behind_the_users_modules_unless_code_comes_first(kernel):
    (package := kernel.folder / "project").mkdir()
    (package / "__init__.py").write_text("from .inner import value")
    code = "%%distributed nprocs=2 pull=value\nfrom project import value"
    for first, expected in (("", (True, None)), ("os.environ['MODE'] = 'early'", (False, "early"))):
        (package / "inner.py").write_text(
            f"import os\n{first}\nimport probe\nvalue = probe.imported_in != os.getpid(), probe.mode"
        )
        kernel.ok(code)
        assert kernel.value("value") == expected


def save_notebook(kernel, code):
    (kernel.folder / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": [code]}]}))


@pytest.mark.parametrize("line", ["", "nprocs=2", "nprocs={ranks}", "nprocs=$run.ranks args='--lr {run.lr}'"])
def test_the_first_cell_finds_templates_only_if_something_shows_that_it_is_coming(kernel, line):
    code = f"%%distributed {line} gather=importer\nimporter = train()"
    kernel.ok("import types\nranks, run = 2, types.SimpleNamespace(ranks=2, lr=0.1)")
    (kernel.packages / "peft.py").write_text("import os\nclass Config: imported_in = os.getpid()")
    kernel.ok("import os, psutil\nfrom peft import Config\ndef train():\n    return Config.imported_in")
    assert templates_of(kernel) == []
    save_notebook(kernel, code)
    kernel.ok("os.environ['JPY_SESSION_NAME'] = 'a.ipynb'" if line else "%distributed config nprocs=2")
    waiting = ready_templates(kernel)
    kernel.ok(code)
    assert kernel.value("importer") == waiting


def test_guessing_the_first_cell_runs_none_of_its_fields(kernel):
    (kernel.packages / "peft.py").touch()
    save_notebook(kernel, "%%distributed nprocs=2 args='{run.rate} {run.other} {run} {count()}'\nimport peft")
    kernel.ok("""
        import os, peft
        os.environ["JPY_SESSION_NAME"], calls = "a.ipynb", []
        def count(*_): calls.append(1)
        class Run:
            rate = property(count)
            __getattr__ = __format__ = __str__ = count
        run = Run()
    """)
    ready_templates(kernel)
    assert kernel.value("calls") == []


@pytest.mark.parametrize("where", ["sent", "before the import", "after the import"])
@pytest.mark.parametrize("standby", ["on", "off"])
def test_quick_imports_hide_none_of_the_users_garbage(kernel, where, standby):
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
        %%distributed nprocs=1 standby={standby}
        {make if where == "before the import" else ""}
        import gc, probe
        {make if where == "after the import" else ""}
        print(gc.isenabled(), noisy is noisy.itself)
    """)
    assert cell.out.splitlines() == [f"[rank 0] {text}" for text in ("importing probe", "True True", "destroyed")]


def test_a_package_that_the_notebook_lacks_is_imported_after_its_seed(kernel):
    (kernel.packages / "drawing.py").write_text("import random; draw = random.random()")
    for _ in range(2):
        kernel.ok("import psutil, random; random.seed(0)")
        kernel.ok("%%distributed nprocs=2 gather=draw\nimport psutil, drawing\ndraw = drawing.draw")
        assert kernel.value("draw") == [kernel.value("random.Random(0).random()")] * 2


def test_files_that_imports_have_opened_are_flushed(kernel):
    (kernel.packages / "logbook.py").write_text("file = open('installed', 'a')")
    (kernel.folder / "mine.py").write_text("file = open('own', 'a')")
    code = "%%distributed nprocs=2\nimport logbook, mine\nlogbook.file.write('x'), mine.file.write('x')"
    kernel.ok(code)
    ready_templates(kernel)
    kernel.ok(code)
    kernel.ok("import mine")
    kernel.ok(code)
    assert [(kernel.folder / name).read_text() for name in ("installed", "own")] == ["x" * 6] * 2


def test_a_cell_may_remove_the_notebooks_directory(kernel):
    kernel.ok("import os; os.mkdir('gone'); os.chdir('gone')")
    kernel.ok("%%distributed nprocs=1 pull=done\nimport os, probe\ndone = os.rmdir(os.getcwd()) is None")
    assert kernel.value("done")
