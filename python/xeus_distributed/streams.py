"""sys.stdout and sys.stderr for a process whose descriptors 1 and 2 are read into a cell."""

from __future__ import annotations

import io
import sys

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
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
