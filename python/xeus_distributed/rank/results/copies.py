"""Describes pulled data that came from the notebook, so that the supervisor can tell if each rank changed its own."""

from __future__ import annotations

import array
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ... import _core
from ...common import place
from ...common.kinds import instance_of, is_data, is_model_or_optimizer
from ...transfer import fingerprints
from .. import link, messages


class ReceivedCopies:
    """The type and digest with which each name arrived. Rank 0 keeps no digest, since its copy is always compared."""

    def __init__(self) -> None:
        self._as_sent: dict[str, tuple[type, int | None]] = {}

    def note_arrival(self, values: Mapping[str, Any], digests: Mapping[str, int | None]) -> None:
        """`digests` has the names that may be pulled, with the digests that are known already."""
        if place.world_size <= 1:
            return
        for name, digest in digests.items():
            if _is_data(value := values[name]):
                self._as_sent[name] = type(value), (digest or digest_of(value)) if place.rank else None
            else:
                self._as_sent.pop(name, None)

    def report(self, cell: int, values: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in self._as_sent.keys() & names:
            kind, as_sent = self._as_sent[name]
            number = _number_for(values[name], as_sent) if type(values.get(name)) is kind else math.nan
            link.send(messages.Replica(cell, name, "", array.array("d", [number]).tobytes()))


def _is_data(value: Any) -> bool:
    """Whether the value is compared by digest. Models and their parts have a comparison that allows for rounding."""
    return is_data(value) and not (is_model_or_optimizer(value) or instance_of(value, "torch.nn", "Parameter"))


def digest_of(value: Any) -> int | None:
    return fingerprints.of_pickle(value, to_notebook=True)


def _number_for(value: Any, as_sent: int | None) -> float:
    """Equal on the ranks whose copies are equal, and NaN for a copy that is as it came or cannot be read."""
    found = fingerprints.with_objects(value, to_notebook=True)
    if found is None or found.digest == as_sent:
        return math.nan
    # Each process pickles a set of texts in an order of its own.
    if any(type(reference()) is set for reference in found.objects.values()):
        contents, weights, _ = fingerprints.of(value)
        return float(_core.hash_bytes(contents + weights) % 2**53)
    return float(found.digest % 2**53)
