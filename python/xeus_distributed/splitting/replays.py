"""Notices calls that repeat an earlier call's draws, as gradient caching does by restoring the generators' states."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .state import generators

_MOST_CALLS = 4096


class Way(NamedTuple):
    """How a call ran. Shares draw other numbers than the whole batch, so a repetition has to run in the same way."""

    pieces: int
    reason: str = ""
    tries_children: bool = False


class Replays:
    def __init__(self) -> None:
        self._ways: dict[tuple[int, int], Way] = {}

    def key_for(self, module: int) -> tuple[int, int]:
        has_gpu = torch.cuda.is_initialized()
        device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
        return module, generators.seed_for(0, generators.states(device))

    def way_of(self, key: tuple[int, int] | None) -> Way | None:
        return None if key is None else self._ways.get(key)

    def note(self, key: tuple[int, int] | None, way: Way) -> None:
        """After the call. One that drew nothing may run in any way."""
        if key is not None and self.key_for(key[0]) != key:
            self._ways[key] = way
            if len(self._ways) > _MOST_CALLS:
                del self._ways[next(iter(self._ways))]
