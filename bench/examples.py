"""The first distributed cell of each example notebook, beside the same cell in two forks of that notebook."""

from __future__ import annotations

import ast
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat

from tests.support.kernel import Kernel, wait_until

from .first_run import pause
from .measure import OURS, VARIABLES, Result, timed

_NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
# The first cells of these need what a fork lacks: a sweep, a map, restarts, a store, a command line or a script's
# main module, which Lightning asks for. JAX cannot be forked.
_NOT_FOR_FORKS = ("background", "embeddings", "jax", "lightning", "lost_kernel", "pasted_script", "restarts")
_MARK = "open('began-' + str(__import__('os').getpid()), 'w').close()"
_IN_FORKS = """
import multiprocessing, os, socket, torch.distributed
def _as_rank(number, port):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), ACCELERATE_USE_CPU="true")
    torch.distributed.init_process_group("gloo")
    globals().update(rank=number, world_size=2)
    exec(_body, globals())
    torch.distributed.barrier()
with socket.create_server(("127.0.0.1", 0)) as _free:
    _port = _free.getsockname()[1]
_forks = [multiprocessing.get_context("fork").Process(target=_as_rank, args=(one, _port)) for one in (0, 1)]
for _one in _forks: _one.start()
for _one in _forks: _one.join()
assert [one.exitcode for one in _forks] == [0, 0]
"""


def _run_plain_cells(kernel: Any, path: Path) -> tuple[str, str]:
    """Returns the magic's line and the body of the first distributed cell."""
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            line, _, body = cell.source.partition("\n")
            if re.match(r"%%distributed(?!.*setup)", line):
                return line, body
            kernel.ok(cell.source)
    raise ValueError(f"{path} has no distributed cell")


def _after_imports(body: str, statement: str) -> str:
    first = next(one for one in ast.parse(body).body if not isinstance(one, ast.Import | ast.ImportFrom))
    lines = body.split("\n")
    return "\n".join([*lines[: first.lineno - 1], statement, *lines[first.lineno - 1 :]])


def _first_mark(kernel: Any) -> float:
    marks = wait_until(lambda: list(kernel.folder.glob("began-*")) or kernel.pump())
    first = min(one.stat().st_mtime for one in marks)
    for one in marks:
        one.unlink()
    return float(first)


def examples(_rounds: int) -> Iterator[Result]:
    for path in sorted(_NOTEBOOKS.glob("*.ipynb")):
        # A split cell starts in the notebook at once, and has benchmarks of its own.
        if "split=on" in path.read_text():
            continue
        with Kernel(environment={**VARIABLES, "JPY_SESSION_NAME": str(path)}) as kernel:
            line, body = _run_plain_cells(kernel, path)
            pause(kernel)
            start, whole = time.time(), {}
            if path.stem.startswith(_NOT_FOR_FORKS):
                kernel.start(f"{line}\n" + _after_imports(body, f"{_MARK}; __import__('time').sleep(600)"))
            else:
                whole[OURS] = [timed(kernel, f"{line}\n{_after_imports(body, _MARK)}")]
            yield Result(f"{path.stem}: until the first line after the imports", {OURS: [_first_mark(kernel) - start]})
            if whole:
                kernel.ok(f"%distributed stop\n_body = {body!r}")
                whole["a fork"] = [timed(kernel, _IN_FORKS)]
                yield Result(f"{path.stem}: the whole cell", whole, targets={"a fork": 1})
