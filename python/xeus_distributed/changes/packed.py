"""An edit to a module that the cell may never import. It stays pickled until then, and so imports nothing itself."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..transfer import parcel, rebuild
from ..transfer.pickler import Pickler
from .edits import Edit


class PackedEdit(NamedTuple):
    """A pickled edit, with the module whose import makes a rank unpack it."""

    root: str
    names: list[str]
    """The globals that the edit's code reads, and then the edit's own name."""
    stream: bytes
    is_sure: bool


def pack(edit: Edit, name: str, needed: Mapping[str, Any]) -> PackedEdit:
    Pickler(stream := io.BytesIO()).dump(parcel.named({**needed, name: edit}))
    return PackedEdit(edit.root, [*needed, name], stream.getvalue(), edit.is_sure)


def unpack(packed: PackedEdit) -> Edit:
    """Unpickles the edit and the globals that it needs. The globals that this process already has are kept."""
    namespace = rebuild.main_namespace()
    parcel.load_named(packed.stream, (), packed.names, namespace.setdefault)
    return namespace.pop(packed.names[-1])
