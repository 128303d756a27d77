"""Packs the files of the user's own modules, so that a node can ask for each content that it lacks."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ... import _core
from ...common import snapshot
from ...node.manifest import SIZE_BYTES, File, OwnModule

_MOST_FILES = _core.MODULE_FILES_LIMIT
_LARGEST_DATA_FILE = 1 << 20


class OwnFiles:
    """Collects files for other nodes. `pieces` has each distinct content once, after its digest and its size."""

    def __init__(self) -> None:
        self.pieces = bytearray()
        self._by_digest: dict[str, File] = {}

    def add(self, name: str, location: Path) -> OwnModule:
        *parents, last = name.split(".")
        paths = dict(itertools.islice(_files_in(location), _MOST_FILES + 1))
        code = {inner: path.read_bytes() for inner, path in paths.items() if path.suffix in (".py", ".so")}
        sizes = {inner: path.stat().st_size for inner, path in paths.items()}
        included = {inner for inner, size in sizes.items() if size <= _LARGEST_DATA_FILE or inner in code}
        can_go = (
            len(paths) <= _MOST_FILES
            and len(self.pieces) + sum(map(sizes.__getitem__, included)) <= _core.MODULES_LIMIT
        )
        if can_go:
            files = {inner: self._piece_of(code.get(inner) or paths[inner].read_bytes()) for inner in sorted(included)}
        else:
            files = {inner: File(hashlib.sha256(content).hexdigest(), 0, 0) for inner, content in code.items()}
        return {
            "name": name,
            "location": str(location),
            "target": os.path.join(*parents, last if location.is_dir() else location.name),
            "files": files,
            "inode": location.parent.stat().st_ino,
            "can_go": can_go,
            "uses_own_path": any(b"__file__" in content for content in code.values()),
            "left_out": sorted(paths.keys() - included),
        }

    def add_snapshot(self, taken: _core.MemoryFile | None) -> dict[str, File]:
        """Adds a snapshot's files. Call it last, so that the modules that the cell is known to need get room first."""
        if not taken:
            return {}
        files = {}
        for path, content in snapshot.read(taken.path).items():
            known = self._by_digest.get(hashlib.sha256(content).hexdigest())
            if known or len(self.pieces) + len(content) <= _core.MODULES_LIMIT:
                files[path] = known or self._piece_of(bytes(content))
        return files

    def _piece_of(self, content: bytes) -> File:
        digest = hashlib.sha256(content).digest()
        if digest.hex() not in self._by_digest:
            piece = digest + len(content).to_bytes(SIZE_BYTES) + content
            self._by_digest[digest.hex()] = File(digest.hex(), len(self.pieces), len(piece))
            self.pieces += piece
        return self._by_digest[digest.hex()]


def _files_in(location: Path) -> Iterator[tuple[str, Path]]:
    """The readable files, by relative path. Hidden ones are left out, since they hold secrets and caches."""
    if location.is_file():
        yield "", location
    for folder, folders, names in os.walk(location, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file() and os.access(path, os.R_OK):
                yield str(path.relative_to(location)), path
