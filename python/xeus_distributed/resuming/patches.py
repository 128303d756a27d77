"""All that a cell with `resume=on` or `stop_after=` changes in libraries while it runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from ..common.import_hooks import when_imported
from ..common.private_names import relied_on

_ADAPTERS = {
    "importlib._bootstrap": "python.adapt",
    "numpy.random": "numpy.adapt",
    "torch": "torch.adapt",
    "safetensors.torch": "torch.adapt_safetensors",
    "transformers.trainer": "trainer.adapt",
    "lightning.pytorch.loops.fit_loop": "lightning.adapt",
    "pytorch_lightning.loops.fit_loop": "lightning.adapt",
}
_INHERITED = object()
_covered: dict[tuple[int, str], tuple[Any, Any]] = {}
"""By its owner's id and its name, each patch that is in place, with what the owner itself had there."""


class Patches:
    """Patches each framework as it is imported, so that its steps and loops reach the `Course`. `close` undoes that."""

    def __init__(self, course: Any) -> None:
        self._course, self.undo = course, contextlib.ExitStack()
        self._adapted: dict[str, Any] = {}
        self._is_open = True

    def open(self) -> None:
        for name in _ADAPTERS:
            when_imported(name, functools.partial(_adapt_if_open, weakref.ref(self), name))

    def close(self) -> None:
        self._is_open, self._course = False, None
        self.undo.close()

    def adapt(self, name: str, module: Any) -> None:
        if self._is_open:
            self._adapted[name] = module
            own_module, _, function = _ADAPTERS[name].partition(".")
            with relied_on(name.partition(".")[0], "its training cannot be resumed or stopped"):
                getattr(import_module(f"{__package__}.frameworks.{own_module}"), function)(self._course, self, module)

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self.undo.enter_context(replaced(owner, name, wrap))

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Removes the patches for the block, since a split cell's helpers would get them as changes to libraries."""
        self.undo.close()
        try:
            yield
        finally:
            for name, module in self._adapted.items():
                self.adapt(name, module)


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wraps an attribute for the block. If the cell has patched it again meanwhile, the cell's patch stays."""
    original, is_inherited = inspect.getattr_static(owner, name), name not in vars(owner)
    own, outer = without_patches(owner).get(name, _INHERITED), _covered.get(key := (id(owner), name))
    setattr(owner, name, wrapped := wrap(original))
    _covered[key] = wrapped, own
    try:
        yield
    finally:
        if outer is None:
            del _covered[key]
        else:
            _covered[key] = outer
        if vars(owner).get(name) is wrapped:
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def without_patches(owner: Any) -> dict[str, Any]:
    """Its own members. A patch on one of the user's classes, such as a trainer's, is no change that a loop has made."""
    members = dict(vars(owner))
    for (owner_id, name), (patch, own) in _covered.items():
        if owner_id == id(owner) and members.get(name) is patch:
            members[name] = own
    return {name: member for name, member in members.items() if member is not _INHERITED}


def _adapt_if_open(patches: weakref.ref[Patches], name: str, module: Any) -> None:
    if (living := patches()) is not None:
        living.adapt(name, sys.modules.get(name, module))
