"""loguru's sinks and levels. loguru's own pickling cannot take an open file or a queue along."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..common.private_names import relied_on
from . import Entry


def entries() -> Iterator[tuple[str, Entry]]:
    if "loguru" in sys.modules:
        with relied_on("loguru", "its sinks do not reach the ranks"):
            core = sys.modules["loguru"].logger._core
            handlers = {number: _for_a_rank(handler) for number, handler in core.handlers.items()}
            yield "loguru's sinks", Entry("loguru", _apply, (_copy_with(core, handlers=handlers),))


def _copy_with(original: Any, **attributes: Any) -> Any:
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


def _for_a_rank(handler: Any) -> Any:
    sink = handler._sink
    if type(sink).__name__ == "FileSink":
        # Ranks append to the file that the notebook has open. Only the notebook may rotate, compress or delete it.
        path = sink._file_path.replace("{", "{{").replace("}", "}}") if sink._file_path else sink._path
        sink = _copy_with(sink, _file=None, _path=path, _kwargs={**sink._kwargs, "mode": "a"})
        sink._rotation_function = sink._retention_function = sink._compression_function = None
    of_queue = ("_queue", "_queue_lock", "_confirmation_event", "_confirmation_lock", "_thread")
    return _copy_with(handler, _sink=sink, _enqueue=False, **dict.fromkeys(of_queue))


@relied_on("loguru", "its sinks do not reach the ranks")
def _apply(core: Any) -> None:
    logger = sys.modules["loguru"].logger
    logger.remove()
    vars(logger._core).update(vars(core))
