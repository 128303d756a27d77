"""The MLflow runs that are open in the notebook. The tracking address and experiment travel in the environment."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Iterator
from typing import Any

from ..common.private_names import relied_on
from . import Entry

_MODULE = "mlflow.tracking.fluent"
_CONSEQUENCE = "what ranks log lands in a run of its own"
_of_the_notebook: list[Any] = []


def entries() -> Iterator[tuple[str, Entry]]:
    if _MODULE in sys.modules:
        with relied_on("MLflow", _CONSEQUENCE):
            runs = list(_open_runs())
            yield "MLflow's open run", Entry(_MODULE, _apply, (runs,), [run.info.run_id for run in runs])


def _open_runs() -> list[Any]:
    return sys.modules[_MODULE]._active_run_stack.get()


@relied_on("MLflow", _CONSEQUENCE)
def _apply(runs: list[Any]) -> None:
    _let_go()
    _open_runs()[:0] = _of_the_notebook[:] = runs
    # `_let_go` runs before MLflow's own handler, which would mark the notebook's run as finished.
    atexit.register(_let_go)


def _let_go() -> None:
    """Takes the notebook's runs off MLflow's stack of open runs, without ending them."""
    _open_runs()[:] = [open_run for open_run in _open_runs() if not any(open_run is run for run in _of_the_notebook)]
