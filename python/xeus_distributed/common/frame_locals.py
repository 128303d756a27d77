"""Reads and assigns the variables of a running function, and leaves no trace in its frame."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator, MutableMapping
from types import FrameType
from typing import Any


class FrameLocals:
    """The local variables of one running function, by name. They can be read and assigned, but not deleted."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, code = frame, frame.f_code
        self.function = code.co_name
        self._names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def __contains__(self, name: str) -> bool:
        return name in self._names and name in self.copy()

    def __getitem__(self, name: str) -> Any:
        return self.copy()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        with _variables_of(self._frame) as variables:
            variables[name] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def __delitem__(self, name: str) -> None:
        raise NameError(f"`{name}` is a local variable of `{self.function}`, and cannot be deleted from here")

    def copy(self) -> dict[str, Any]:
        with _variables_of(self._frame) as variables:
            return {name: value for name, value in variables.items() if name in self._names}


@contextlib.contextmanager
def _variables_of(frame: FrameType) -> Iterator[MutableMapping[str, Any]]:
    """Gives the frame's `f_locals`, and leaves the function's own `locals()` as it was.

    Before Python 3.13 both are one dictionary, which reading `f_locals` refills and the frame keeps alive.
    """
    if sys.version_info >= (3, 13):
        yield frame.f_locals
        return
    before = dict(_given_by_locals(frame))
    variables = frame.f_locals
    try:
        yield variables
    finally:
        variables.clear()
        variables.update(before)


def _given_by_locals(frame: FrameType) -> dict[str, Any]:
    """The frame's `locals()` dictionary, read from the frame's memory.

    In Python 3.11 and 3.12 every official way to it refills it. Their frames' layout will not change any more.
    """
    words = ctypes.POINTER(ctypes.c_void_p)
    # The frame object has its header, the caller, and then the interpreter's record of the call.
    record = ctypes.cast(ctypes.cast(id(frame) + object.__basicsize__, words)[1], words)
    globals_at = 1 if sys.version_info < (3, 12) else 3
    if (record[globals_at], record[globals_at + 1]) != (id(frame.f_globals), id(frame.f_builtins)):
        raise RuntimeError("this build of Python lays its frames out in an unknown way")
    return ctypes.cast(record[globals_at + 2], ctypes.py_object).value if record[globals_at + 2] else {}
