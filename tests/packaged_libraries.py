"""Runs each case of differential/libraries.txt in ranks and then plainly, in a kernel of its own.

`tools/try-libraries` installs what these need.
"""

import os
from pathlib import Path

import pytest

from .support.kernel import KERNELS, Kernel

CASES = Path(__file__).parent / "differential"
VARIABLES = {
    "PYTHONPATH": os.pathsep.join([str(CASES), os.environ.get("PYTHONPATH", "")]),
    "CUDA_VISIBLE_DEVICES": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def cases():
    for part in (CASES / "libraries.txt").read_text().split("\n== ")[1:]:
        title, _, code = part.partition("\n")
        notebook, cell = code.strip().split("\n--\n")
        *statements, last = cell.split("\n")
        body = "\n".join([*statements, f"text = describe(({last}))"])
        yield pytest.param(notebook, body, title.endswith("[refused]"), id=title.removesuffix(" [refused]"))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("notebook", "body", "is_refused"), list(cases()))
def test_a_rank_gives_what_the_plain_cell_gives(name, notebook, body, is_refused):
    with Kernel(name, VARIABLES) as kernel:
        kernel.ok(f"from describe import describe\n{notebook}")
        # A sweep leaves the notebook's generators where the plain cell needs them.
        if is_refused:
            kernel.fails(f"%%distributed nprocs=1\n{body}", "RankError", "%%distributed setup=")
            return
        kernel.ok(f"%%distributed nprocs=1 each=[0] as=trial gather=text\n{body}")
        (of_rank,) = kernel.value("text")
        kernel.ok(body)
        assert of_rank == kernel.value("text")
