"""Applies the notebook's changes inside a value to a group's own copy of the value, which keeps the ranks' work."""

from __future__ import annotations

import contextlib
from typing import Any

from ...changes import edits
from ...changes.edits import Edit
from ...transfer import sent_objects
from ...transfer.scan import TransferError


def merge(name: str, own: Any, kind: str, key: sent_objects.Key | None, changes: list[Edit]) -> None:
    """`kind` names the type of the notebook's value, and `key` the object that the ranks once got for it."""
    # A name that now holds a wrapper, as after `model = DDP(model)`, still leads to the object that was sent.
    if type(own).__name__ != kind and key is not None:
        with contextlib.suppress(LookupError):
            own = sent_objects.recall(key)
    try:
        if type(own).__name__ != kind:
            raise LookupError(f"the ranks' is of type {type(own).__name__}")
        for edit in changes:
            edits.follow(own, edit.path[:-1])
        for edit in changes:
            edits.make(own, edit.path, edit.value)
    except (LookupError, AttributeError, TypeError) as error:
        raise TransferError(
            f"the notebook has changed `{changes[0].place}`, which does not fit what the ranks have made of `{name}` "
            f"({error}). To replace theirs with the notebook's, add push={name}"
        ) from None
