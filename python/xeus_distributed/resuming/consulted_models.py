"""Notices an iterator that calls a model which the turns train. A replay would call it with its first weights."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..common.kinds import instance_of


class ConsultedModels:
    """A profile function sees the calls, since a hook would reach a split cell's helpers and a loader's workers."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[Any, int]] = {}
        """Each after its id, and with its version as it was first used."""
        self._process = os.getpid()

    def watch(self, fetch: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if sys.getprofile() is not None:
            return fetch()
        sys.setprofile(self._on_event)
        try:
            return fetch()
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if os.getpid() != self._process:
            sys.setprofile(None)
        elif event == "call" and frame.f_code.co_name == "_call_impl":
            layer = frame.f_locals.get("self")
            for weight in layer.parameters(recurse=False) if instance_of(layer, "torch.nn", "Module") else ():  # type: ignore[union-attr]
                if weight.requires_grad and type(weight).__name__ == "Parameter" and not weight.is_inference():
                    self._weights.setdefault(id(weight), (weight, weight._version))

    def have_been_trained(self) -> bool:
        return any(weight._version != version for weight, version in self._weights.values())
