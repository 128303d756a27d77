"""pandas copies shared data at the first write, and pickling makes it forget what is shared."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ... import _core
from ...common.kinds import instance_of
from ...common.private_names import relied_on
from .. import rebuild


def reduce(value: Any, pickler: Any) -> Any:
    if not (instance_of(value, "pandas", "DataFrame") or instance_of(value, "pandas", "Series")):
        return NotImplemented
    kind: Any = type(value)
    if kind.__reduce__ is not object.__reduce__ or not _may_share(value):
        return NotImplemented
    if pickler.knows_anything():
        # The frame may share data with an earlier one, which counts as the only owner in a group's ranks.
        _core.require_memory(int(sys.modules["numpy"].sum(value.memory_usage())))
        return rebuild.same, (value.copy(deep=True),)
    make, arguments, state, *_ = value.__reduce_ex__(5)
    return make, arguments, state, None, None, _restore_as_shared


def _may_share(frame: Any) -> bool:
    with relied_on("pandas", "the first write to a frame copies it"):
        return any(block.refs.has_reference() for block in frame._mgr.blocks)
    return True


def _restore_as_shared(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    # pandas counts the data as shared while a shallow copy lives. The finalizer keeps one as long as the frame.
    weakref.finalize(frame, id, frame.copy(deep=False))
