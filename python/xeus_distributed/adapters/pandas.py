"""pandas copies shared data at the first write, and pickling makes it forget what is shared."""

from __future__ import annotations

import weakref
from typing import Any

from ..private_names import relied_on
from . import instance_of


def reduce(value: Any, pickler: Any) -> Any:
    if not (instance_of(value, "pandas", "DataFrame") or instance_of(value, "pandas", "Series")):
        return NotImplemented
    # In a group, a later cell may send a frame that shares with this one.
    if type(value).__reduce__ is not object.__reduce__ or not (pickler.for_group or _may_share(value)):
        return NotImplemented
    make, arguments, state, *_ = value.__reduce_ex__(5)
    return make, arguments, state, None, None, _restore_as_shared


def _may_share(frame: Any) -> bool:
    with relied_on("pandas", "the first write to a frame copies it"):
        return any(block.refs.has_reference() for block in frame._mgr.blocks)
    return True


def _restore_as_shared(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    # While a shallow copy lives, pandas counts the data as shared.
    weakref.finalize(frame, id, frame.copy(deep=False))
