"""Runs each case of cases/ plainly and in a rank, and compares the value of its last line, in the rank and back home.

A case is a title, the notebook's cells, `--`, and the cell. Its title may end in `[refused: TEXT]`,
`[stopped: TEXT]` for an error in the rank, or `[announced: TEXT]`. A line with `+` separates the notebook's cells.
With XEUS_DISTRIBUTED_ALL_FRESH=1, the cases that import a large library also run on fresh ranks.
"""

import os
import re
from pathlib import Path

import pytest

from ..support.kernel import CLEAR_RANK, FORGET_NAMES, Kernel

HERE = Path(__file__).parent
QUICK_TO_IMPORT = ("python", "dataclasses", "numpy")


def cases():
    for path in sorted(HERE.glob("cases/*.txt")):
        imports, *parts = path.read_text().split("\n== ")
        is_quick = path.stem in QUICK_TO_IMPORT or os.environ.get("XEUS_DISTRIBUTED_ALL_FRESH")
        for part in parts:
            title, _, code = part.partition("\n")
            for options in ["group=g", "group=none", "group=none standby=off"][: 3 if is_quick else 1]:
                name = f"{path.stem}: {title.partition(' [')[0]} ({options})"
                is_slow = "standby" in options or ("none" in options and path.stem in ("python", "numpy"))
                marks = [pytest.mark.slow] if is_slow else []
                yield pytest.param(imports, title, *code.strip().split("\n--\n"), options, id=name, marks=marks)


@pytest.fixture(scope="module")
def kernel():
    with Kernel(environment={"PYTHONPATH": str(HERE), "CUDA_VISIBLE_DEVICES": ""}) as kernel:
        kernel.ok("%distributed config nprocs=1")
        yield kernel


@pytest.mark.parametrize(("imports", "title", "notebook", "cell", "options"), list(cases()))
def test_case(kernel, imports, title, notebook, cell, options):
    kernel.ok(CLEAR_RANK)
    kernel.ok(FORGET_NAMES)
    cells = [f"from describe import describe\n{imports}", *notebook.split("\n+\n")]
    for code in cells:
        kernel.ok(code)
    *statements, last = cell.split("\n")
    body = "\n".join([*statements, f"result = {last}", "text = describe(result)"])
    in_rank = kernel.run(f"%%distributed {options} gather=result,text\n{body}")
    kind, fragment = re.search(r"(?:\[(\w+): (.*)\])?$", title).groups()
    if kind in ("refused", "stopped"):
        assert in_rank.ename == ("UsageError" if kind == "refused" else "RankError") and fragment in in_rank.text, (
            in_rank.text
        )
        return
    assert in_rank.status == "ok", in_rank.text
    if kind == "announced":
        assert "[distributed]" in in_rank.err and fragment in in_rank.err, in_rank.text
        return
    # Fresh ranks rightly say that a case which steps an optimizer does not pull it.
    assert "[distributed]" not in re.sub(r".* and did not pull it\..*", "", in_rank.err)
    there, back_home = kernel.value("text[0], describe(result[0])")
    # The rank has moved the notebook's generators on.
    for code in cells if re.search(r"seed|rng|Generator|Random", imports + notebook) else ():
        kernel.ok(code)
    plain = kernel.ok(body)
    assert there == back_home == kernel.value("text")
    assert ("Warning" in in_rank.err) <= ("Warning" in plain.err), in_rank.err
