"""Runs each case of module_cases/ plainly and in ranks. The format is that of test_cases.py.

A group has imported the libraries before the notebook changes them. With state=off the result has to be another, or
the case would show nothing. A title that ends in `[fails]` has a notebook cell that raises.
"""

import os
import re
from pathlib import Path

import pytest

from ..support.kernel import FORGET_NAMES, Kernel
from . import DEFAULTS

HERE = Path(__file__).parent
PATH = os.pathsep.join(map(str, [HERE, HERE / "modules" / "own", HERE / "modules" / "site-packages"]))
QUICK_TO_IMPORT = ("own", "installed", "standard")
FORGET_MODULES = """
    %distributed stop
    import sys
    for name in [name for name in sys.modules if name.startswith(("project", "gadget", "uses_gadget"))]:
        del sys.modules[name]
"""


def cases_in(file):
    imports, *parts = (HERE / "module_cases" / f"{file}.txt").read_text().split("\n== ")
    for part in parts:
        title, _, code = part.partition("\n")
        notebook, cell = code.strip().split("\n--\n")
        *statements, last = cell.split("\n")
        yield imports, title, notebook.split("\n+\n"), "\n".join([*statements, f"text = describe(({last}))"])


def parameters(files):
    for file in files:
        for case in cases_in(file):
            marks = [pytest.mark.slow] if file == "others" else []
            yield pytest.param(file, *case, id=f"{file}: {case[1].partition(' [')[0]}", marks=marks)


def new_kernel(**options):
    return Kernel(environment={"PYTHONPATH": PATH, "CUDA_VISIBLE_DEVICES": ""}, **options)


@pytest.fixture(scope="module")
def kernel(request):
    with new_kernel() as kernel:
        kernel.ok(DEFAULTS)
        yield kernel


def in_rank(kernel, options, body):
    kernel.ok("text = None")
    cell = kernel.run(f"%%distributed {options} pull=text\n{body}")
    return cell, kernel.value("text")


def compare(kernel, title, body, all_options):
    if refusal := re.search(r"\[refused: (.*)\]$", title):
        for options in all_options:
            cell, _ = in_rank(kernel, options, body)
            assert cell.ename == "UsageError" and refusal[1] in cell.text and "setup=" in cell.text, cell.text
            kernel.ok(f"%%distributed {options}\nimport colorsys\nprint(rank)")
        return
    results = [in_rank(kernel, options, body) for options in all_options]
    _, without = in_rank(kernel, "state=off standby=off" if "" in all_options else "state=off group=off_", body)
    kernel.ok(body)
    for cell, text in results:
        assert (cell.status, text) == ("ok", kernel.value("text")) and "[distributed]" not in cell.err, cell.text
    assert without != kernel.value("text")


@pytest.mark.parametrize(
    ("kernel", "imports", "title", "notebook", "body"),
    list(parameters(path.stem for path in sorted(HERE.glob("module_cases/*.txt")))),
    indirect=["kernel"],
    scope="module",
)
def test_case(request, kernel, imports, title, notebook, body):
    is_quick = request.node.callspec.params["kernel"] in QUICK_TO_IMPORT
    kernel.ok(FORGET_MODULES if is_quick else "")
    kernel.ok(FORGET_NAMES)
    kernel.ok(f"from describe import describe\n{imports}")
    kernel.ok(f"%%distributed group=g\n{imports}")
    for code in notebook:
        cell = kernel.run(code)
        assert (cell.status == "error") == title.endswith("[fails]"), cell.text
    compare(kernel, title, body, ["", "group=g"] if is_quick else ["group=g"])
