"""Makes a rank, and its children, import the user's modules as they were when the run began.

Python's own loader is given other bytes, so that paths and `__file__` stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import util
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from .. import _core
from . import notices

_HEADER = re.compile(rb"([^\0]+)\0(\d+)\0")
_FILE_IN_COMMAND = r"""[^\s'"<>|;=]+\.py\b"""


def read(path: str) -> dict[str, memoryview]:
    """The files of a snapshot, in the form that `src/session/module_snapshots.hpp` describes."""
    records, files, at = memoryview(_core.Mapping(path)), {}, 0
    while header := _HEADER.match(records, at):
        at = header.end() + int(header[2])
        files[os.fsdecode(header[1])] = records[header.end() : at]
    return files


def pack(files: Mapping[str, bytes]) -> bytes:
    return b"".join(b"%b\0%d\0%b" % (os.fsencode(path), len(content), content) for path, content in files.items())


class _Snapshot:
    """The user's source files as they were when the run began, and which of them the run has written since."""

    def __init__(self, path: str, list_of_writes: str, is_quiet: bool) -> None:
        self._file = io.FileIO(path)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.taken_at = os.fstat(self._file.fileno()).st_mtime
        self.is_quiet = is_quiet
        self.reloads_take_edits = False
        self.list_of_writes = list_of_writes
        self._written: set[str] = set()

    def close(self) -> None:
        self._file.close()

    @functools.cached_property
    def files(self) -> dict[str, memoryview]:
        return read(f"/proc/self/fd/{self._file.fileno()}")

    @functools.cached_property
    def last_names(self) -> set[str]:
        return {path.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2] for path in self.files}

    def note_write(self, path: str) -> None:
        if path in self.files and path not in self._written:
            self._written.add(path)
            with contextlib.suppress(OSError), open(self.list_of_writes, "ab") as writes:
                writes.write(b"\0%b\0" % os.fsencode(path))

    def note_reload(self, path: str) -> None:
        with contextlib.suppress(OSError):
            if self.reloads_take_edits and os.stat(path).st_mtime >= self.taken_at:
                self._written.add(os.path.abspath(path))

    def was_written(self, path: str) -> bool:
        """Whether this process, or another of the same attempt or trial on this machine, has written the file."""
        return path in self._written or b"\0%b\0" % os.fsencode(path) in (content_of(self.list_of_writes) or b"")


_current: _Snapshot | None = None
_loaded: dict[str, bytes] = {}
"""By path, the bytes that each module from a snapshot was compiled from."""


def use(path: str, list_of_writes: str, is_quiet: bool = False) -> None:
    """Makes imports read the snapshot at `path`, or the disk if there is none.

    Processes that share `list_of_writes` see the files that any of them writes.
    """
    global _current
    earlier, _current = _current, _Snapshot(path, list_of_writes, is_quiet) if path and os.path.exists(path) else None
    if earlier is not None:
        earlier.close()
    if _current is not None:
        _install()


def in_use() -> tuple[str, str]:
    """The arguments of `use` for a child process."""
    return ("", "") if _current is None else (_current.path, _current.list_of_writes)


@contextlib.contextmanager
def reloads_taking_edits() -> Iterator[None]:
    """Lets `importlib.reload` read edited files, which is how a cell with `into=` brings an edit into the job."""
    if _current is not None:
        _current.reloads_take_edits = True
    try:
        yield
    finally:
        if _current is not None:
            _current.reloads_take_edits = False


@functools.cache
def _install() -> None:
    stats_on_disk, data_on_disk, lines_on_disk = (
        SourceFileLoader.path_stats,
        SourceFileLoader.get_data,
        linecache.updatecache,
    )

    def path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
        """Every import of a file begins here. An OSError keeps the import from reading or writing cached bytecode."""
        is_as_on_disk = _choose_source(path)
        stats = stats_on_disk(loader, path)
        # The file is compared after its time was taken, so that an edit in between cannot label the wrong bytecode.
        if not is_as_on_disk or (path in _loaded and _loaded[path] != content_of(path)):
            if path in _loaded and _current and not _current.is_quiet and stats["mtime"] >= _current.taken_at:
                notices.say(f"{path} has changed since this run began, and the run keeps the version of its start")
            raise OSError
        return stats

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        return _loaded[path] if path in _loaded else data_on_disk(loader, path)

    def updatecache(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
        if filename in _loaded:
            with contextlib.suppress(SyntaxError, UnicodeError):
                lines = io.StringIO(util.decode_source(_loaded[filename]).removesuffix("\n") + "\n").readlines()
                linecache.cache[filename] = -1, 0, lines, filename
                return lines
        return lines_on_disk(filename, module_globals)

    SourceFileLoader.path_stats, SourceFileLoader.get_data = path_stats, get_data  # type: ignore[method-assign,assignment]
    linecache.updatecache = updatecache
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    _core.watch_writes(_note_writes)


def _choose_source(path: str) -> bool:
    """Notes in `_loaded` the snapshot's bytes for a file that is about to be imported, if those are to be used.

    Returns False for a file that the run has written itself. Its cached bytecode may be stale, and yet have the same
    size and second.
    """
    _loaded.pop(path, None)
    if _current is None or (file := os.path.abspath(path)) not in _current.files:
        return True
    linecache.cache.pop(path, None)
    if _current.was_written(file):
        return False
    _loaded[path] = bytes(_current.files[file])
    return True


class _Finder:
    """Sees each reload, and finds a file that was deleted during the run, as by a switch to another branch."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if _current is None or (last_name := name.rpartition(".")[2]) not in _current.last_names:
            return None
        _current.note_reload(getattr(target, "__file__", None) or "")
        folders = [entry for entry in (sys.path if path is None else path) if isinstance(entry, str)]
        for index, folder in enumerate(folders):
            for file in (os.path.abspath(os.path.join(folder, last_name + end)) for end in ("/__init__.py", ".py")):
                if file in _current.files:
                    if os.path.exists(file) or _current.was_written(file):
                        return None
                    earlier = PathFinder.find_spec(name, folders[:index])
                    return None if earlier and earlier.origin else util.spec_from_file_location(name, file)
        return None


def _note_writes(*arguments: object) -> None:
    """Gets the arguments of each call that writes, renames or removes a file, or that starts a program."""
    # No error may escape, since it would come out of the user's own call, such as `open`.
    with contextlib.suppress(Exception):
        for argument in (
            item for given in arguments for item in (given if isinstance(given, list | tuple) else [given])
        ):
            if (
                _current
                and isinstance(argument, str | bytes | os.PathLike)
                and ".py" in (text := os.fsdecode(argument))
            ):
                for file in (text, *re.findall(_FILE_IN_COMMAND, text)):
                    _current.note_write(os.path.abspath(file))


def content_of(path: str | os.PathLike[str]) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None
