"""Keeps a check's runs from printing or writing files, and notes that they tried."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ... import _core
from ..errors import Unshared

_KEEP_CACHES = ("importlib", "triton", "torch._dynamo", "torch._inductor")
_attempts: list[list[str]] = []


@functools.cache
def _listen() -> None:
    _core.watch_writes(_refuse_write)


def _refuse_write(*_: Any) -> None:
    if _attempts:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(module.startswith(_KEEP_CACHES) and module != "torch._dynamo.eval_frame" for module in modules):
            _attempts[-1].append("its forward writes a file")
            raise Unshared(_attempts[-1][-1])


class Printed:
    has_text = False


@contextlib.contextmanager
def confined() -> Iterator[Printed]:
    """Raises `Unshared` if the block opens a file for writing. What it prints goes nowhere."""
    _listen()
    printed, attempts = Printed(), list[str]()
    with tempfile.TemporaryFile() as sink, contextlib.ExitStack() as undo:
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            undo.callback(os.close, copy := os.dup(number))
            undo.callback(os.dup2, copy, number)
            os.dup2(sink.fileno(), number)
            undo.callback(stream.flush)
        # `torch.save` opens its file in compiled code, where Python does not see it.
        undo.callback(setattr, torch._C, "PyTorchFileWriter", torch._C.PyTorchFileWriter)
        torch._C.PyTorchFileWriter = _refuse_write
        undo.callback(_attempts.clear)
        _attempts.append(attempts)
        yield printed
        undo.close()
        printed.has_text = os.fstat(sink.fileno()).st_size > 0
    if attempts:
        raise Unshared(attempts[0])
