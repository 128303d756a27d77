"""sys.stdout and sys.stderr for a process whose descriptors 1 and 2 are read into a cell."""

from __future__ import annotations

import io
import sys
from typing import Any

from . import _core


def use_line_writers(errors: str) -> None:
    """Makes both streams unbuffered, with each printed line in one write."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        getattr(sys, name).flush()
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        vars(raw)["write"] = _core.line_writer(descriptor)
        stream = io.TextIOWrapper(raw, encoding="utf-8", errors=errors, write_through=True)
        vars(stream)["mode"] = "w"
        _bypass_encoder(stream, descriptor)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _bypass_encoder(stream: io.TextIOWrapper, descriptor: int) -> None:
    """ASCII needs none. No subclass does this, since cloudpickle and others know these streams by their exact type."""
    shortcut = _core.ascii_writer(descriptor, stream.write)

    def reconfigure(**settings: Any) -> None:
        # The stream may now buffer or translate, and ASCII must not overtake the rest.
        if vars(stream).get("write") is shortcut:
            del stream.write
        io.TextIOWrapper.reconfigure(stream, **settings)

    vars(stream).update(write=shortcut, reconfigure=reconfigure)
