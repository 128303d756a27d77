"""Takes a call's arguments or outputs apart into tensors and the rest, whatever objects hold them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.installed import is_users_module
from .errors import Unshared, describe
from .transport import memory

NUMBER = "n"
_LARGEST_BYTES = 1 << 20
_PLAIN = (Tensor, torch.nn.Parameter)


class Layout(NamedTuple):
    """A pickle without its tensors. Its numbers stand apart, so that calls which differ only in those look alike."""

    data: bytes
    numbers: tuple[int | float, ...]


class Parts(NamedTuple):
    """A value that has been taken apart. `put_together` makes it again, with these tensors or with others."""

    layout: Layout
    tensors: list[Tensor]
    code: list[Any]
    """The modules, and the user's classes and functions. They go to a helper with the model, and not with each call."""


class _LayoutPickler(pickle.Pickler):
    """Pickles a value without its numbers, tensors and code, which it collects in lists."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        # With a memo, the pickles of equal values would differ by which of their strings are the same object.
        self.fast = True
        self.numbers: list[int | float] = []
        self.tensors: list[Tensor] = []
        self.code: list[Any] = []
        self._plain: dict[int, Tensor] = {}
        self._names: dict[int, str] = {}

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if kind is int or kind is float:
            self.numbers.append(value)
            return NUMBER
        if id(value) not in self._names:
            if issubclass(kind, Tensor):
                if not memory.is_ordinary(value):
                    raise Unshared(f"it takes or gives a {kind.__name__} of a kind that cannot be cut by rows")
                if kind not in _PLAIN or vars(value):
                    return None
                self._names[id(value)] = f"t{len(self.tensors)}"
                self.tensors.append(value)
            elif issubclass(kind, torch.nn.Module) or (
                issubclass(kind, type | FunctionType) and is_users_module(value.__module__)
            ):
                self._names[id(value)] = f"c{len(self.code)}"
                self.code.append(value)
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        """A tensor with a class or attributes, as fastai's and Keras's masked ones, goes as a plain one with those."""
        if not isinstance(value, Tensor):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            plain = self._plain.setdefault(id(value), Tensor.as_subclass(value, Tensor))
        return _as_it_was, (plain, type(value), vars(value))


def _as_it_was(plain: Tensor, kind: type, attributes: dict[str, Any]) -> Tensor:
    tensor = plain if kind in _PLAIN else plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class Filler(pickle.Unpickler):
    """Unpickles a layout, and fills its numbers, tensors and code back in."""

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], code: Sequence[Any] = ()) -> None:
        super().__init__(io.BytesIO(layout.data))
        self._numbers, self._lists = iter(layout.numbers), {"t": tensors, "c": code}

    def persistent_load(self, name: str) -> Any:
        return next(self._numbers) if name == NUMBER else self._lists[name[0]][int(name[1:])]


def take_apart(value: Any) -> Parts:
    pickler = _LayoutPickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Unshared:
        raise
    except Exception as error:
        raise Unshared(f"it takes or gives something that cannot be pickled ({describe(error)})") from None
    if file.tell() > _LARGEST_BYTES:
        raise Unshared("it takes or gives much data that is not in tensors")
    return Parts(Layout(file.getvalue(), tuple(pickler.numbers)), pickler.tensors, pickler.code)


def put_together(layout: Layout, tensors: Sequence[Tensor], code: Sequence[Any]) -> Any:
    return Filler(layout, tensors, code).load()
