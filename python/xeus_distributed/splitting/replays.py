"""Notices calls that repeat an earlier call's draws, as gradient caching does by restoring the generators' states."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .state import generators

_MOST_CALLS = 4096


class CallWay(NamedTuple):
    """How a call ran. Shares draw other numbers than the whole batch, so a repetition has to run in the same way."""

    pieces: int
    reason: str = ""
    tries_children: bool = False


class Replays:
    """Remembers how each call that drew random numbers ran, by its module and the generators' state before it."""

    def __init__(self) -> None:
        self._ways: dict[tuple[int, int], CallWay] = {}

    def key_for(self, module: int) -> tuple[int, int]:
        has_gpu = torch.cuda.is_initialized()
        device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
        return module, generators.seed_for(0, generators.states(device))

    def way_of(self, key: tuple[int, int] | None) -> CallWay | None:
        return None if key is None else self._ways.get(key)

    def note(self, key: tuple[int, int] | None, way: CallWay) -> None:
        """Call this after the module's call. A call that drew nothing is not noted, since it may run in any way."""
        if key is not None and self.key_for(key[0]) != key:
            self._ways[key] = way
            if len(self._ways) > _MOST_CALLS:
                del self._ways[next(iter(self._ways))]
