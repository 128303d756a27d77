"""What ranks or trials have in common and should not. Each tells the supervisor, which compares."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import stat
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ... import _core
from ...common import place
from ...common.cell_format import Description
from ...common.import_hooks import when_imported
from .. import link, messages

_MOST_FILES = 1000
_NOT_THE_USERS = ("/.", "/__pycache__/", "/torchinductor_", "/xdist-")
_written: dict[str, None] | None = None
"""The files that the cell has emptied and written. None while there is nobody to compare them with."""


def install() -> None:
    when_imported("torch", _watch_torch_save)


def begin_cell(is_trial: bool) -> None:
    global _written
    if is_trial or place.world_size > 1:
        _watch_opens()
        _written = {}


@functools.cache
def _watch_opens() -> None:
    def note(*event: Any) -> None:
        is_open = len(event) == 3 and type(event[2]) is int and not isinstance(event[1], int)
        if is_open and event[2] & os.O_TRUNC and not event[2] & (os.O_APPEND | os.O_EXCL):
            _note_written(event[0])

    _core.watch_writes(note)


def _watch_torch_save(torch: Any) -> None:
    """`torch.save` opens its file in C++."""
    original: Callable[..., None] = torch.save

    @functools.wraps(original)
    def save(obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
        _note_written(f)
        original(obj, f, *arguments, **options)

    torch.save = torch.serialization.save = save


def _note_written(path: Any) -> None:
    if _written is not None and len(_written) < _MOST_FILES and isinstance(path, str | bytes | os.PathLike):
        with contextlib.suppress(OSError):
            _written[os.path.abspath(os.fsdecode(path))] = None


def report_files(cell: int, is_trial: bool) -> None:
    """Tells the supervisor which files the cell has written from their start.

    A file that was renamed since is left out. An empty one is reported without a warning's text: it has cost
    nothing if all ranks find it empty, but a peer may only just have emptied it.
    """
    global _written
    paths, _written = _written or {}, None
    for path in paths:
        with contextlib.suppress(OSError):
            facts, shown = os.stat(path), path.removeprefix(os.path.join(os.getcwd(), ""))
            is_users = not shown.endswith(".lock") and not any(marker in f"/{shown}" for marker in _NOT_THE_USERS)
            if is_users and stat.S_ISREG(facts.st_mode):
                key = ascii([socket.gethostname(), facts.st_dev, facts.st_ino])
                text = f"{{}} each wrote {shown!r} from its start, so it has only one's contents, or a mix. "
                for cure, applies, is_of_trials in (
                    ("Write it on rank 0 alone, or put the rank in its name", place.world_size > 1, False),
                    ("Put the trial's item in its name", is_trial, True),
                ):
                    if applies:
                        link.send(
                            messages.Likeness(cell, key, text + cure if facts.st_size else "", False, is_of_trials)
                        )


def report_trial(number: int, cell: Description, values: Mapping[str, Any]) -> None:
    """Tells the supervisor which random numbers this trial drew, so that it can point out trials that are alike.

    Trials that read their item may draw the same numbers on purpose, so their results are compared too.
    """
    generators = sys.modules.get("xeus_distributed.state.generators")
    if (
        generators is None
        or (cell["reads_item"] and not cell["gather"])
        or not (drawn := generators.digests_if_moved())
    ):
        return
    from ..results.copies import digest_of

    results = [digest_of(values[name]) for name in cell["gather"]] if cell["reads_item"] else []
    if None not in results:
        same_results = " and gave the same results" if results else ""
        text = (
            f"{{}} all drew the same random numbers{same_results}, since each "
            f"starts from the notebook's seed. To make them differ, seed in the cell from `{cell['item_name']}`"
        )
        link.send(messages.Likeness(number, ascii([drawn, results]), text, True, True))
