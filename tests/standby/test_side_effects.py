"""What an import does to other modules and to the environment is the same in the notebook and in every kind of rank."""

import sys

import pytest

from ..support.kernel import Kernel, wait_until

PACKAGES = {
    "core": "def rate(): return 1\nclass Net:\n    def size(self): return 1",
    "patcher": "import core\nkept, size = core.rate, core.Net.size\n"
    "core.rate, core.Net.size = lambda: kept() + 100, lambda self: size(self) + 100",
    "forgetful": "import core\ncore.rate = lambda: 100",
    "hidden": "import core\ndef patch(): setattr(core, 'rate', lambda: 7)\npatch()",
    "setter": "import os\nos.environ['MODE'] = 'set'",
}
# The notebook's cells, the distributed cell, and what it has to print.
CASES = {
    "a patch taken back": (["import core\nrate = core.rate\nimport patcher", "core.rate = rate"], "core.rate()", "1"),
    "a patch taken back, whose package the cell uses": (
        ["import core, patcher", "core.rate, core.Net.size = patcher.kept, patcher.size"],
        "core.rate(), core.Net().size(), patcher.__name__",
        "1 1 patcher",
    ),
    "a patch taken back from the user's module": (
        ["import core\nrate = core.rate\nimport mine", "core.rate = rate\ndel rate"],
        "core.rate()",
        "1",
    ),
    "a patch made by a function": (["import hidden, core"], "core.rate()", "7"),
    "a variable removed": (["import core, os", "import setter\ndel os.environ['MODE']"], "os.getenv('MODE')", "None"),
    "a variable changed": (
        ["import os, setter", "%env MODE=mine"],
        "os.getenv('MODE'), setter.__name__",
        "mine setter",
    ),
    "a name imported before the patch": (["import core"], "from core import rate\nimport patcher\nrate()", "1"),
    "a name imported after the patch": (["import core"], "import patcher\nfrom core import rate\nrate()", "101"),
    "a name sent before the patch": (["from core import rate"], "import patcher\nrate()", "1"),
}


@pytest.fixture
def kernel(tmp_path):
    packages = tmp_path / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    packages.mkdir(parents=True)
    for name, text in PACKAGES.items():
        (packages / f"{name}.py").write_text(text)
    with Kernel(environment={"PYTHONUSERBASE": str(tmp_path)}) as kernel:
        (kernel.folder / "mine.py").write_text(PACKAGES["patcher"])
        kernel.ok("%distributed config nprocs=1")
        kernel.ok("%%distributed\npass")
        yield kernel


def wait_for_templates(kernel):
    wait_until(lambda: "ready" in kernel.ok("%distributed status").out)


@pytest.mark.parametrize(("cells", "code", "expected"), CASES.values(), ids=CASES)
def test_the_first_run_a_rerun_and_a_cold_rank_print_what_the_notebook_does(kernel, cells, code, expected):
    for cell in cells:
        kernel.ok(cell)
    imports, _, last = code.rpartition("\n")
    body = f"{imports}\nprint({last})"
    for options in ("", "", "standby=off", "group=g"):
        assert kernel.ok(f"%%distributed {options}\n{body}").out == f"[rank 0] {expected}\n", options
        wait_for_templates(kernel)
    assert kernel.ok(body).out == f"{expected}\n"


def test_a_template_that_ran_a_patch_for_one_cell_does_not_serve_a_cell_that_takes_the_name_first(kernel):
    kernel.ok("import core")
    assert kernel.ok("%%distributed\nimport core, patcher\nprint(core.rate())").out == "[rank 0] 101\n"
    assert kernel.ok("%%distributed\nfrom core import *\nimport patcher\nprint(rate())").out == "[rank 0] 1\n"
    assert "`import patcher` replaces `core.*`" in kernel.ok("%distributed status").out


def test_a_variable_of_the_run_stays_the_runs_though_the_notebook_changed_it_after_an_import(kernel):
    (kernel.folder / "ports.py").write_text("import os\nos.environ['MASTER_PORT'] = '1'")
    kernel.ok("import core, os, ports\ndel os.environ['MASTER_PORT']")
    assert kernel.ok("%%distributed\nprint(core.rate(), int(os.environ['MASTER_PORT']) > 1)").out == "[rank 0] 1 True\n"


def test_a_patch_that_kept_no_original_cannot_be_taken_back_in_silence(kernel):
    kernel.ok("import core\nrate = core.rate\nimport forgetful\ncore.rate = rate")
    kernel.fails("%%distributed\nimport forgetful\nprint(core.rate())", "RankError", "`core.rate`", "setup=")
