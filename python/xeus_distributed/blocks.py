"""`xeus_distributed.split`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, Unpack


class Options(TypedDict, total=False):
    """The options of a split cell, as Python's values."""

    split: Literal["on", "always", "off"] | bool
    nprocs: int | Literal["auto"]
    gpus: Sequence[int] | Literal["all"]
    env: Mapping[str, str]
    logs: str | os.PathLike[str] | None
    standby: bool
    store: str | os.PathLike[str]
    autosave: float | Literal[False]


def split(**options: Unpack[Options]) -> contextlib.AbstractContextManager[None]:
    """Shares the work of the block's models out over the GPUs, as `%%distributed split=on` does for a cell.

    The block runs once, in this process, and gives the result that it gives without this. It works in a notebook and in
    a script. Inside a rank or another split block, it changes nothing.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        name = next(iter(unknown))
        raise TypeError(f"split has no option {name}=; it takes {'=, '.join(Options.__annotations__)}=")
    if "XEUS_DISTRIBUTED_GPUS" in os.environ:
        return contextlib.nullcontext()
    from .notebook.magics import calls

    return calls.splitting(options)
