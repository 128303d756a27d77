"""The end of a script, without the third of a second that tearing down torch's modules takes."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Container, Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import _core
from ..common import notices
from ..common.private_names import relied_on

_frozen_files: list[weakref.ref[io.IOBase]] = []


@relied_on("Python", "a rank does not wait for its threads")
def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def freeze() -> None:
    """Hides all that exists so far from the collector, so that `finish` need not walk through torch three times."""
    _frozen_files[:] = map(weakref.ref, _open_files())
    gc.freeze()


def finish(namespace: dict[str, Any], kept: Container[str] = ()) -> None:
    """Runs atexit handlers and destructors, and flushes every file. The `kept` names wait for `drop_values`."""
    with relied_on("Python", "atexit handlers do not run in ranks"):
        atexit._run_exitfuncs()
    drop_values(namespace, kept)


def drop_values(namespace: dict[str, Any], kept: Container[str] = ()) -> None:
    # Files are flushed first, because the collection may close one ahead of the buffer that sits on it.
    _flush(_open_files())
    # Code stays, since destructors may call it.
    for name in reversed(list(namespace)):
        if (
            name not in kept
            and not name.startswith("__")
            and not isinstance(namespace.get(name), ModuleType | FunctionType | type | str | int | float)
        ):
            namespace.pop(name, None)
    gc.collect()
    files = _open_files()
    _flush(files)
    # A compressed file is complete only once it is closed.
    for file in files:
        if type(file).__module__ in ("gzip", "bz2", "lzma", "compression.zstd"):
            with _reporting_lost_writes(file):
                file.close()
    _flush(files)
    flush_streams()


def flush_streams() -> None:
    _flush([sys.stdout, sys.stderr])
    _core.flush_c_streams()


def _open_files() -> list[io.IOBase]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    frozen = [file for reference in _frozen_files if (file := reference()) is not None]
    return frozen + [candidate for candidate in objects if type(candidate) in kinds]


def _flush(files: list[Any]) -> None:
    for file in files:
        with _reporting_lost_writes(file):
            # A reader that another thread is blocked in would hold its lock.
            if file.writable():
                file.flush()


@contextlib.contextmanager
def _reporting_lost_writes(file: Any) -> Iterator[None]:
    """Names a file that the disk refuses. As at Python's own exit, no file's error keeps the others from being written.

    Other errors come from files that are closed or half built, and from pipes whose reader has gone.
    """
    with contextlib.suppress(Exception):
        try:
            yield
        except OSError as error:
            if error.errno is not None and os.path.exists(os.fspath(file.name)):
                notices.say(f"{file.name} was left open, and its end could not be written ({error.strerror})")
