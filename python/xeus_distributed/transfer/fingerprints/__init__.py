"""The one place that answers "has this value changed?". Take a digest now, and compare it with a later one.

    of(value)           equal for equal values in any process, and in any release
    of_pickle(value)    of what would be sent, with all that is shared inside it. It is the quickest for a whole value
    of_surface(value)   of what a compiled object holds itself, without the objects inside it
    exact               of all that decides what a function returns
    storage_digests     of a tensor's memory, computed on its device
    samples             of a part of what is too large to read at every save

Importing this imports no pickler and no framework.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...common import notices
from .surface import of_surface
from .values import Fingerprint, are_same, of

if TYPE_CHECKING:
    from ..scan import Scan

__all__ = ["Fingerprint", "are_same", "of", "of_pickle", "of_surface", "with_objects"]


def of_pickle(value: Any, *, to_notebook: bool = False) -> int | None:
    """None for a value that cannot be pickled. It differs between processes if the value holds a set of texts."""
    found = with_objects(value, to_notebook=to_notebook)
    return None if found is None else found.digest


def with_objects(value: Any, *, to_notebook: bool = False) -> Scan | None:
    """The digest of `of_pickle`, with the objects that the same pass has met. None if the value cannot be pickled."""
    from ..scan import scan

    try:
        with notices.discarded():
            return scan(value, compare=True, to_notebook=to_notebook)
    except Exception:
        # A value's own pickling may raise anything, and such a value has no digest.
        return None
