"""sys.stdout and sys.stderr for a process whose descriptors 1 and 2 are read into a cell."""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

from .. import _core


def use_line_writers(errors: str) -> None:
    """Makes both streams unbuffered, with each printed line in one write."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        getattr(sys, name).flush()
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        vars(raw)["write"] = _core.line_writer(raw)
        # The descriptor may be a file in a template, and becomes a pipe in the ranks that it forks.
        vars(raw)["seekable"] = lambda: False
        stream = io.TextIOWrapper(raw, encoding="utf-8", errors=errors, write_through=True)
        vars(stream)["mode"] = "w"
        _bypass_encoder(stream)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _bypass_encoder(stream: io.TextIOWrapper) -> None:
    """Gives the stream a quick `write` for ASCII. A subclass would not do: cloudpickle and others test exact types."""
    shortcut = _core.ascii_writer(stream)

    def change(method: str, **settings: Any) -> Any:
        # The stream may now buffer, translate or refuse, and must do the same for ASCII.
        if vars(stream).get("write") is shortcut:
            del stream.write
        return getattr(io.TextIOWrapper, method)(stream, **settings)

    vars(stream).update(
        {name: functools.partial(change, name) for name in ("reconfigure", "close", "detach")}, write=shortcut
    )
