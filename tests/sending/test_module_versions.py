"""A run has one version of the user's modules, that of its start."""

import shutil

import pytest

from ..support import jobs
from ..support.kernel import wait_until

PAUSE = "open('waiting', 'w').close(), wait_for('edited')"


@pytest.fixture
def kernel(xkernel, tmp_path):
    xkernel.ok(f"{jobs.WAIT_FOR}\nimport importlib, sys\nos.chdir({str(tmp_path)!r})\n%distributed config nprocs=1")
    yield xkernel
    xkernel.ok(f"__import__('os').chdir({str(xkernel.folder)!r})\n%distributed stop")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)


def edit_meanwhile(folder, files):
    wait_until((folder / "waiting").exists, 60)
    write(folder, {**files, "edited": ""})


@pytest.mark.parametrize("background", ["none", "j"])
def test_every_trial_has_the_first_version_and_the_next_cell_the_edit(kernel, tmp_path, background):
    write(tmp_path, {"mine.py": "VALUE = 1"})
    cell = kernel.start(f"""
        %%distributed each=range(3) as=item gather=seen background={background}
        import mine
        seen = mine.VALUE, mine.__file__
        {PAUSE}
    """)
    edit_meanwhile(tmp_path, {"mine.py": "VALUE = 22"})
    cell = cell.finish() if background == "none" else kernel.ok("%distributed attach j")
    assert kernel.value("seen") == [(1, str(tmp_path / "mine.py"))] * 3
    assert cell.err.count("mine.py has changed since this run began") == 1
    assert kernel.ok("%%distributed\nimport mine\nprint(mine.VALUE)").text == "[rank 0] 22\n"


def test_a_restart_has_the_first_version_and_its_traceback_the_lines_that_ran(kernel, tmp_path):
    write(tmp_path, {"mine.py": "def fail():\n    raise ValueError('fir' + 'st')"})
    cell = kernel.start(f"%%distributed restarts=1\nimport mine\n{PAUSE}\nmine.fail()")
    edit_meanwhile(tmp_path, {"mine.py": "def fail():\n    return 'second'"})
    assert cell.finish().ename == "RankError" and "raise ValueError('fir' + 'st')" in cell.traceback
    assert "second" not in cell.text


def test_late_imports_and_spawned_children_have_the_first_version(kernel, tmp_path):
    names = ["lone", "package.inner.deep", "loose.folder.part", "deleted", "gone.part", "beside"]
    files = {f"work/{name.replace('.', '/')}.py": "def value():\n    return 1" for name in names[:-1]}
    files["lib/beside.py"] = files["work/lone.py"]
    write(tmp_path, {**files, **{f"work/{name}/__init__.py": "" for name in ("package", "package/inner", "gone")}})
    kernel.ok(f"os.chdir('work')\nnames = {names}\ndef load(name):\n    return importlib.import_module(name).value()")
    cell = kernel.start(f"""
        %%distributed pull=seen
        import multiprocessing
        sys.path.append("../lib")
        {PAUSE}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen = pool.map(load, names), [load(name) for name in names]
    """)
    wait_until((tmp_path / "work" / "waiting").exists, 60)
    write(tmp_path, {**dict.fromkeys(files, "def value():\n    return 2"), "work/deleted.py": None})
    shutil.rmtree(tmp_path / "work" / "gone")
    edit_meanwhile(tmp_path / "work", {})
    assert cell.finish().status == "ok", cell.text
    assert kernel.value("seen") == ([1] * 6,) * 2


@pytest.mark.parametrize(
    "writing",
    [
        "open('made.py', 'w').write(text)",
        "open('draft', 'w').write(text); os.replace('draft', 'made.py')",
        "os.system(f'echo {text} > made.py')",
    ],
)
def test_a_module_that_one_rank_writes_is_what_all_import(kernel, writing):
    for value in (1, 2):
        cell = kernel.ok(f"""
            %%distributed nprocs=2 gather=seen
            text = "VALUE={value}"
            if rank == 0:
                {writing}
                os.mkdir("written{value}")
            wait_for("written{value}")
            importlib.invalidate_caches()
            seen = importlib.import_module("made").VALUE
        """)
        assert kernel.value("seen") == [value] * 2 and cell.err == ""


def test_a_group_takes_each_cells_version_for_a_reload_or_a_first_import(kernel, tmp_path):
    write(tmp_path, {"early.py": "VALUE = 1", "late.py": "VALUE = 1"})
    kernel.ok("import early")
    kernel.ok("%%distributed group=g\nassert early.VALUE == 1")
    write(tmp_path, {"early.py": "VALUE = 22", "late.py": "VALUE = 22"})
    kernel.ok("%%distributed group=g\nimport late\nassert (early.VALUE, late.VALUE) == (1, 22)")
    kernel.ok("importlib.reload(early)")
    kernel.ok("%%distributed group=g\npass")
    kernel.ok("%%distributed group=g\nassert early.VALUE == 22")


def test_an_inner_cell_has_its_jobs_version_unless_it_reloads(kernel, tmp_path):
    write(tmp_path, {"mine.py": "VALUE = 1"})
    kernel.ok("import xeus_distributed")
    kernel.ok("%%distributed background=j\nwhile True:\n    time.sleep(0.01), xeus_distributed.report()")
    write(tmp_path, {"mine.py": "VALUE = 22"})
    kernel.ok("%%distributed into=j pull=seen\nimport mine\nseen = mine.VALUE, importlib.reload(mine).VALUE")
    assert kernel.value("seen") == (1, 22)


def test_a_package_whose_import_failed_half_way_stops_no_cell(xkernel):
    (xkernel.folder / "halted" / "loose").mkdir(parents=True)
    (xkernel.folder / "halted" / "loose" / "part.py").write_text("")
    (xkernel.folder / "halted" / "__init__.py").write_text("from .loose import part\n1 / 0")
    xkernel.fails("import halted", "ZeroDivisionError")
    xkernel.ok("six = 6")
    assert xkernel.ok("%%distributed nprocs=1\nprint(six * 7)").out == "[rank 0] 42\n"
