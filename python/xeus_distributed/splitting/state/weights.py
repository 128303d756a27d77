"""Knows which of the notebook's tensors each helper has, and which of them have changed since."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..transport import messages
from ..transport.link import Link
from . import checksums


@dataclasses.dataclass
class _KnownTensor:
    key: int
    reference: weakref.ref[Tensor]
    sent: dict[Link, tuple[Any, int | None]] = dataclasses.field(default_factory=dict)
    """For each helper that has the tensor, the place and the checksum that it had when it was sent."""


class SentWeights:
    """Sends each helper the tensors that it lacks or that have changed, and notes those that the notebook has freed.

    Every tensor of a model counts as a weight here: parameters, buffers, and those in attributes and globals.
    """

    def __init__(self) -> None:
        self._known: dict[int, _KnownTensor] = {}
        self._keys = itertools.count()
        self.ended: list[int] = []
        """The keys of the tensors that the notebook no longer has. It is only ever appended to."""

    def keys_of(self, tensors: Sequence[Tensor]) -> list[int]:
        return [self._find(tensor).key for tensor in tensors]

    def _find(self, tensor: Tensor) -> _KnownTensor:
        if (known := self._known.get(address := id(tensor))) is None:
            ending = weakref.ref(tensor, lambda _: self.ended.append(self._known.pop(address).key))
            known = self._known[address] = _KnownTensor(next(self._keys), ending)
        return known

    def send_changes(self, tensors: Sequence[Tensor], links: Iterable[Link]) -> list[int]:
        """Returns the tensors' checksums."""
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        rows = list(
            zip(map(self._find, tensors), zip(places, checksums.of(tensors), strict=True), tensors, strict=True)
        )
        for link in links:
            if changed := [row for row in rows if row[0].sent.get(link) != row[1]]:
                are_replaced = [known.sent.get(link, (None,))[0] != state[0] for known, state, _ in changed]
                link.send(messages.Weights([row[0].key for row in changed], are_replaced), [row[2] for row in changed])
                for known, state, _ in changed:
                    known.sent[link] = state
        return [state[1] for _, state, _ in rows]

    def doubt(self, tensors: Iterable[Tensor]) -> None:
        """Makes these tensors go again, since the helpers have written to their own copies."""
        for known in map(self._find, tensors):
            known.sent = {link: (place, None) for link, (place, _) in known.sent.items()}
