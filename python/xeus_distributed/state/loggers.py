"""The levels, handlers and formats of `logging`. A rank keeps the handlers that its own imports have made."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import Entry

_OF_THE_KERNEL = ("IPKernelApp", "KernelApp", "ipykernel", "IPython", "traitlets", "tornado", "parso", "Comm")
_ever_set: set[str] = set()
_ever_had_handlers: set[str] = set()


class Handler(NamedTuple):
    """A logging handler in a form that can be pickled. `destination` is a file's path, a stream's name, or empty."""

    kind: type[logging.Handler]
    destination: str
    attributes: dict[str, Any]


def entries() -> Iterator[tuple[str, Entry]]:
    for name, logger in [("root", logging.root), *logging.root.manager.loggerDict.items()]:
        if not isinstance(logger, logging.Logger) or name.partition(".")[0] in _OF_THE_KERNEL:
            continue
        package = name.partition(".")[0]
        # torch sets a hundred of its loggers up itself, from the environment.
        if package == "torch" and logger.level in (logging.NOTSET, logging.WARNING):
            continue
        handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
        default_level = logging.WARNING if logger is logging.root else logging.NOTSET
        if handlers or logger.filters or logger.level != default_level or logger.disabled or not logger.propagate:
            _ever_set.add(name)
        if name in _ever_set:
            # A library sets its logger up as it is imported, which has to come first.
            owner = package if package in sys.modules and package != "__main__" else "logging"
            flags = name, logger.level, logger.propagate, logger.disabled
            yield f"the logger {name}", Entry(owner, _set_flags, flags)
            if package != "torch" and (handlers or logger.filters or name in _ever_had_handlers):
                _ever_had_handlers.add(name)
                parts = name, list(logger.filters), list(map(_describe, handlers))
                # A library's own handler need not be sent, since the rank's import makes it again.
                yield f"the logger {name}'s handler", Entry(owner, _set_handlers, parts, is_optional=owner != "logging")
    if logging.root.manager.disable or "" in _ever_set:
        _ever_set.add("")
        yield "logging.disable", Entry("logging", logging.disable, (logging.root.manager.disable,))


def _destination(handler: Any) -> str:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    name = str(getattr(getattr(handler, "stream", None), "name", "")).strip("<>")
    return name if name in ("stdout", "stderr") else ""


def _describe(handler: logging.Handler) -> Handler:
    destination = _destination(handler)
    left_out = ("lock", "flush", "stream") if destination else ("lock",)
    return Handler(
        type(handler), destination, {name: value for name, value in vars(handler).items() if name not in left_out}
    )


def _set_flags(name: str, level: int, propagates: bool, is_disabled: bool) -> None:
    logger = logging.getLogger(name)
    # Setting a level is slow, since it walks through every logger.
    if logger.level != level:
        logger.setLevel(level)
    logger.propagate, logger.disabled = propagates, is_disabled


def _set_handlers(name: str, filters: list[Any], handlers: list[Handler]) -> None:
    logger = logging.getLogger(name)
    logger.filters = filters
    own = {(type(present), _destination(present)): present for present in logger.handlers}
    logger.handlers = [present for present in logger.handlers if isinstance(present, logging.NullHandler)]
    for described in handlers:
        if (handler := own.pop((described.kind, described.destination), None)) is None:
            handler = _rebuild(described)
        vars(handler).update((key, described.attributes[key]) for key in ("level", "formatter", "filters"))
        logger.addHandler(handler)


def _rebuild(described: Handler) -> logging.Handler:
    handler = described.kind.__new__(described.kind)
    logging.Handler.__init__(handler)
    vars(handler).update(described.attributes)
    if isinstance(handler, logging.FileHandler):
        # The file is opened at the first record. Mode "w" would wipe out what the notebook and the other ranks wrote.
        vars(handler).update(stream=None, mode="a", delay=True)
    elif described.destination:
        vars(handler)["stream"] = getattr(sys, described.destination)
    return handler
