"""Seeds, logging and the like reach the ranks, and so do imports that patch and `setup=` cells."""

import os
import subprocess
import sys

import pytest
from jupyter_client.manager import run_kernel

from ..support.kernel import Kernel

DRAW = "random.random(), float(numpy.random.rand()), torch.rand(1).item()"


def test_ranks_have_streams_of_their_own_until_the_notebook_seeds():
    with Kernel() as kernel:

        def draw(options="group=g"):
            kernel.ok(f"%%distributed nprocs=2 {options} gather=drawn\ndrawn = {DRAW}")
            return kernel.value("drawn")

        def all_differ(first, second):
            return all(one != other for one, other in zip(first, second, strict=True))

        kernel.ok("import random, numpy, torch")
        kernel.ok("""
            for module, read, write in (random, "getstate", "setstate"), (numpy.random, "get_state", "set_state"):
                before = getattr(module, read)(); module.seed(1); getattr(module, write)(before)
            with torch.random.fork_rng(): torch.manual_seed(1)
        """)
        assert all_differ(*draw())
        seed = "random.seed(0); numpy.random.seed(0); torch.manual_seed(0);"
        kernel.ok(seed)
        assert all_differ(*draw("state=off standby=off"))
        first = draw()
        second, third, fourth = draw(""), [kernel.value(DRAW)] * 2, draw()
        kernel.ok(seed)
        assert [first, second, third, fourth] == [[kernel.value(DRAW)] * 2 for _ in range(4)]
        kernel.ok("%%distributed group=g\nrandom.seed(rank); numpy.random.seed(rank); torch.manual_seed(rank + 1);")
        kernel.ok(DRAW)
        assert all_differ(*draw())
        kernel.ok(seed)
        assert draw() == first


def test_generators_in_variables_move_on_and_sweeps_and_jobs_leave_all_alone(xkernel):
    make = "import numpy, random; random.seed(0); rng, own = numpy.random.default_rng(0), random.Random(0)"
    draw = "random.random(), float(rng.random()), own.random()"
    xkernel.ok(f"{make}; drawn = []")
    for options in ("", "", "group=g", "group=g", ""):
        assert xkernel.ok(f"%%distributed nprocs=2 {options} pull=one\none = {draw}").err == ""
        xkernel.ok("drawn.append(one)")
    xkernel.ok(f"%%distributed nprocs=2 each=range(2) as=item\n{draw};")
    xkernel.ok(f"%%distributed nprocs=1 background=j\n{draw};")
    xkernel.ok(f"%distributed attach j\ndrawn.append(({draw}))\n{make}")
    assert xkernel.value("drawn") == [xkernel.value(draw) for _ in range(6)]
    xkernel.ok("random.seed()")


def test_what_was_set_before_the_extension_loaded_counts(tmp_path):
    with run_kernel(kernel_name="python3", cwd=tmp_path) as client:
        for code in [
            "import random, numpy; random.seed(0); numpy.random.seed(0); numpy.set_printoptions(precision=1)",
            "from numpy.random import seed; from random import seed as other; seeders = [other]; random.random()",
            "unseeded, typed = map(numpy.random.default_rng, [None, 0xF1E2D3C4B5A697887960514233241506])",
            "%load_ext xeus_distributed",
            cell := "%%distributed nprocs=1 standby=off pull=seen\nseen = random.random(), str(numpy.random.rand(1))",
            "random.seed(0); numpy.random.seed(0); random.random()",
            check := "assert seen == (random.random(), str(numpy.random.rand(1)))",
            "random.seed(); numpy.random.seed(); seed(1); seeders[0](1)",
            cell,
            "random.seed(1); numpy.random.seed(1)",
            check,
            "%%distributed nprocs=2 standby=off gather=own,same\nown, same = unseeded.random(), typed.random()",
            "assert own[0] != own[1] and same[0] == same[1]",
        ]:
            assert client.execute_interactive(code, timeout=60)["content"]["status"] == "ok"


def test_logging_warnings_and_plot_settings_hold_in_ranks(own_kernel):
    kernel = own_kernel
    kernel.ok("""
        import logging, warnings, matplotlib
        class Tagged(logging.Formatter):
            def format(self, record): return f"{tag} {record.getMessage()}"
        tag, log = "tagged", logging.getLogger("Common")
        logging.basicConfig(level=logging.INFO, format="%(levelname)s|%(message)s")
        log.addHandler(logging.FileHandler("train.log", "w")); log.handlers[0].setFormatter(Tagged())
        log.info("notebook")
        warnings.filterwarnings("ignore"); warnings.filterwarnings("error", "fatal")
        matplotlib.rcParams["lines.linewidth"] = 7
    """)
    cell = """
        %%distributed nprocs=1 {}
        import matplotlib, numpy
        log.info("rank"); log.debug("detail"); warnings.warn("quiet"); numpy.float64(1) / 0
        print(matplotlib.rcParams["lines.linewidth"])
    """
    for options in ("", "group=g", "group=g"):
        shown = kernel.ok(cell.format(options))
        assert (shown.out, shown.err) == ("[rank 0] 7.0\n", "[rank 0] INFO|rank\n")
    assert (kernel.folder / "train.log").read_text() == "tagged notebook\n" + "tagged rank\n" * 3
    kernel.fails("%%distributed nprocs=1\nwarnings.warn('fatal')", "RankError", "UserWarning")
    assert "INFO|" not in kernel.ok(cell.format("state=off")).err
    kernel.ok("%%distributed group=g\nmatplotlib.rcParams['lines.linewidth'] = 3")
    kernel.ok("log.setLevel('DEBUG')")
    shown = kernel.ok(cell.format("group=g"))
    assert shown.out == "[rank 0] 3.0\n" and "DEBUG|detail" in shown.err
    kernel.ok("log.setLevel('NOTSET'); matplotlib.rcdefaults()")
    shown = kernel.ok(cell.format("group=g"))
    assert shown.out == "[rank 0] 1.5\n" and "DEBUG" not in shown.err
    kernel.ok("import threading\nlog.handlers[0].guard = threading.Lock()")
    for options in ("", "group=g", "group=g"):
        kernel.fails(cell.format(options), "UsageError", "the logger Common's handler cannot reach the ranks", "setup=")
    kernel.ok(
        "%%distributed nprocs=1 standby=off\nimport sys\n"
        "assert not {'matplotlib', 'numpy', 'IPython'} & set(sys.modules)"
    )


def test_jax_keeps_64_bits_where_the_notebook_asked_for_them():
    with Kernel() as kernel:
        kernel.ok("import jax; jax.config.update('jax_enable_x64', True); wide = jax.numpy.ones(1)")
        assert kernel.ok("%%distributed nprocs=1 standby=off\nprint(wide.dtype)").out == "[rank 0] float64\n"


@pytest.fixture
def library(own_kernel):
    files = {
        "core": "SCALE, TABLE = 1, {}\nclass Learner: pass\ndef scaled(x): return x * SCALE\ndef look(): return TABLE",
        "by_decorator": "import core\n(lambda f: setattr(core.Learner, 'fit', f))(lambda self: 'fitted')",
        "plugin": "import core\ncore.TABLE['plugin'] = 1",
        "heavy": "import core\nprint('heavy was imported')",
    }
    for name, text in files.items():
        (own_kernel.folder / f"{name}.py").write_text(text)
    own_kernel.ok("%distributed config nprocs=2\nimport core")
    return own_kernel


def test_imports_that_add_to_what_travels_run_in_the_ranks_and_others_do_not(library):
    library.ok("import by_decorator, plugin, heavy\nlearner = core.Learner()")
    cell = library.ok("%%distributed show=0\nprint(learner.fit(), core.look())")
    assert (cell.out, cell.err) == ("[rank 0] fitted {'plugin': 1}\n", "")


def test_a_library_that_patches_a_submodule_finds_it_in_its_package(own_kernel):
    own_kernel.ok("import torch, numpy; numpy.random.seed(0)")
    own_kernel.ok("import pandas")
    assert own_kernel.ok("%%distributed nprocs=1 standby=off\nprint(torch.ones(1).item())").out == "[rank 0] 1.0\n"


def test_a_setup_carries_a_patch_that_cannot_travel(library):
    library.ok("import threading\nfactor, lock = 3, threading.Lock()\ncore.guard = lock")
    library.fails("%%distributed\ncore.scaled(1);", "UsageError", "`core.guard`", "setup=")
    assert library.ok("%%distributed\nprint(factor)").err == ""
    library.ok("""
        %%distributed setup=patches
        import threading
        core.SCALE = factor
        original, lock, calls = core.scaled, threading.Lock(), []
        class Result: pass
        core.guard = lock
        def scaled(x):
            with lock: calls.append(x)
            return original(x) + 1
        core.scaled, core.Result, core.calls = scaled, Result, calls
    """)
    assert library.value("core.scaled(1)") == 4
    library.ok("result = Result()")
    for options in ("", "group=g"):
        cell = library.ok(f"""
            %%distributed {options} pull=made
            assert core.scaled(2) == 7 and original(1) == 3 and core.calls == [1, 2] and not lock.locked()
            assert type(result) is core.Result
            made = core.Result()
        """)
        assert cell.err == "" and library.value("type(made) is Result")
    library.ok("%%distributed group=g\nassert core.scaled(2) == 7")
    assert "Set-up 'patches'" in library.ok("%distributed status").out


def test_a_setup_is_replaced_by_name_exported_and_removed(library):
    show = "%%distributed nprocs=1\nprint(core.scaled(1))"
    for scale in (2, 5):
        library.ok(f"%%distributed setup=scale\ncore.SCALE *= {scale}")
        assert library.ok(show).out == f"[rank 0] {scale}\n"
    library.fails("%%distributed setup=scale\n1 / 0", "ZeroDivisionError")
    library.ok("%distributed export script.py")
    variables = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE"], "0")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=library.folder, env=variables) == b"5\n"
    assert "Removed" in library.ok("%%distributed setup=scale\n# gone").out
    assert library.ok(show).out == "[rank 0] 1\n"
    library.ok("%%distributed setup=picky\nimport os\nassert 'RANK' not in os.environ, 'not here'")
    library.fails(show, "RankError", "not here", "line 3")
    library.fails("%distributed config setup=x", "UsageError", "cannot be a default")


def test_a_group_follows_autoreload(library):
    library.ok("%load_ext autoreload\n%autoreload 2")
    library.ok("%%distributed group=g\nlearner, scaled = core.Learner(), core.scaled")
    file = library.folder / "core.py"
    file.write_text("class Learner:\n    def fit(self): return 'new'\ndef scaled(x): return -x")
    os.utime(file, (file.stat().st_mtime + 5,) * 2)
    assert library.ok("%%distributed group=g show=0\nprint(learner.fit(), scaled(1))").out == "[rank 0] new -1\n"


def test_an_optuna_study_in_memory_takes_values_that_the_notebook_drew(xkernel):
    xkernel.ok("import optuna\nstudy = optuna.create_study()\ntrials = [study.ask() for _ in range(2)]")
    xkernel.ok("configs = [{'x': trial.suggest_float('x', 0, 1)} for trial in trials]")
    assert xkernel.ok("%%distributed nprocs=2 each=configs as=config gather=score\nscore = config['x']").err == ""
    xkernel.ok("for trial, value in zip(trials, score): study.tell(trial, value)")
    assert xkernel.value("study.best_value == min(score) < max(score)")


def test_a_mistyped_plain_cell_harms_no_later_cell(kernel):
    for text in ('x = % """', '? =% """', "def f(:"):
        kernel.run(text)
    kernel.ok("%%distributed nprocs=1\nimport json")
