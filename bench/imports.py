"""What the extension adds to a plain import, for a package outside site-packages."""

from __future__ import annotations

import compileall
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .measure import OURS, Result, in_turn, new_kernel, timed
from .peer_kernels import ipykernel

_MODULES = 500
_CLASS = """
@register
class Model{number}:
    sizes = {{"small": 1, "large": [2, 3]}}

    def __init__(self, width=1, *, depth=2):
        self.width, self.depth = width, depth

    def forward(self, x):
        return x * self.width

    @property
    def size(self):
        return self.width * self.depth


def make{number}(name, options=None):
    return Model{number}(**options or {{}})
"""


def _write_package(folder: Path) -> None:
    """Each module has five classes and five functions, and adds the classes to the package's registry."""
    (package := folder / "large").mkdir()
    (package / "registry.py").write_text("MODELS = []\ndef register(cls):\n    MODELS.append(cls)\n    return cls")
    for module in range(_MODULES):
        classes = "".join(_CLASS.format(number=number) for number in range(5))
        (package / f"part{module}.py").write_text(f"import json, os\nfrom .registry import register\n{classes}")
    (package / "__init__.py").write_text("".join(f"from . import part{module}\n" for module in range(_MODULES)))
    compileall.compile_dir(package, quiet=1)


def imports(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        _write_package(Path(folder))
        prepare = f"import sys; sys.path.insert(0, {folder!r})"
        use = f"%%distributed nprocs=2\nassert len(large.registry.MODELS) == {5 * _MODULES}"
        second_cells = []

        def with_extension(_round: int) -> float:
            with new_kernel("ipykernel") as kernel:
                kernel.ok(prepare)
                seconds = timed(kernel, "import large")
                kernel.ok(use)
                second_cells.append(timed(kernel, use))
                return seconds

        def without(_round: int) -> float:
            with ipykernel() as kernel:
                kernel.ok(prepare)
                return timed(kernel, "import large")

        samples = in_turn(2 * rounds, {OURS: with_extension, "without the extension": without})
    work = f"a plain import of {_MODULES} modules from a folder"
    yield Result(work, samples, targets={"without the extension": round(1 / 1.2, 3)})
    yield Result("a second distributed cell that uses them", {OURS: second_cells}, limit=0.3)
