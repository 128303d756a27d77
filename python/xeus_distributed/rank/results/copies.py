"""Describes pulled data that came from the notebook, so that the supervisor can tell if each rank changed its own."""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...common import notices, place
from ...common.kinds import instance_of, is_model_or_optimizer, stage_of
from ...transfer import references, scan
from .. import link, messages


class Copies:
    def __init__(self) -> None:
        self._as_sent: dict[str, tuple[type, int | None]] = {}

    def note_arrival(self, values: Mapping[str, Any], digests: Mapping[str, int | None]) -> None:
        """`digests` has the names that may be pulled, with the digests that are known already."""
        for name, digest in digests.items() if place.world_size > 1 else ():
            if _is_data(value := values[name]):
                self._as_sent[name] = type(value), (digest or digest_of(value)) if place.rank else None
            else:
                self._as_sent.pop(name, None)

    def report(self, cell: int, values: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in self._as_sent.keys() & names:
            kind, as_sent = self._as_sent[name]
            digest = digest_of(values[name]) if type(values.get(name)) is kind else None
            number = math.nan if digest in (None, as_sent) else float(hash(digest) % 2**53)
            link.send(messages.Replica(cell, name, "", array.array("d", [number]).tobytes()))


def _is_data(value: Any) -> bool:
    """Whether the value is compared by digest. Models and their parts have a comparison that allows for rounding."""
    return stage_of(value) == 3 and not (is_model_or_optimizer(value) or instance_of(value, "torch.nn", "Parameter"))


def digest_and_objects(value: Any) -> tuple[int | None, Iterable[references.Reference]]:
    # A value that only this rank has need not be picklable.
    with contextlib.suppress(Exception), notices.sent_to(id):
        found = scan.scan(value, compare=True, to_notebook=True)
        return found.digest, found.objects.values()
    return None, ()


def digest_of(value: Any) -> int | None:
    # Each process orders a set of texts in its own way.
    return digest_and_objects(sorted(map(repr, value)) if type(value) is set else value)[0]
