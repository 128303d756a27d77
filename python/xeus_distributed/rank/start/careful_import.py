"""Runs one import in a template, and says whether forks of the template are still as good as cold ranks."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ... import _core
from ...common import import_entries
from ...common.installed import is_users_module
from ...transfer.garbage import collection_paused
from . import gpu_questions, random_streams

# pyarrow's allocator starts this thread, and handles a fork itself.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
# NVML keeps the driver's files open, and works in a fork. CUDA itself is asked whether it has started.
_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidia")
# With this variable, `torch.cuda.is_available()` asks NVML and leaves CUDA alone.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Harm(enum.IntEnum):
    """What an import has done to a template's process, from the mildest to the worst."""

    NO_FORKS = 1
    """The process can still become one rank."""
    HOLDS_DEVICE = 2
    """The process can become one rank, and must not wait for a cell."""
    USELESS = 3
    """A rank has to run the import itself."""


class Obstacle(NamedTuple):
    """An import that keeps a template from forking ranks, and why."""

    entry: str
    harm: Harm
    reason: str

    def describe(self) -> str:
        module, _, name = self.entry.partition(":")
        statement = f"from {module} import {name}" if name else f"import {module}"
        return f"`{statement}` {self.reason}, so each rank runs that import and the later ones itself."


class _ReadOfOneRun(BaseException):
    """Ends an import that reads a variable which only the ranks will have. `except Exception` does not catch it."""


def run(entry: str, variables_of_one_run: Collection[str]) -> Obstacle | None:
    modules, threads, files = set(sys.modules), _threads(), _open_files()
    shared_memory = _shared_memory()
    was_read: list[str] = []
    try:
        with (
            collection_paused(),
            _watched_variables(variables_of_one_run, was_read),
            gpu_questions.answered_by_a_fork(),
            random_streams.watched() as seeded,
            _watched_temporary_paths() as temporary_paths,
        ):
            import_entries.run(entry)
    except BaseException as error:
        # The cell will meet the same error, and report it with its own line.
        if not was_read:
            return Obstacle(entry, Harm.USELESS, f"raises {type(error).__name__}")
    if was_read:
        return Obstacle(entry, Harm.USELESS, f"reads {was_read[0]}")
    # The notebook names a package in one of the user's folders only where that is a library.
    if not is_users_module(entry.partition(":")[0]) and (
        own := sorted(filter(is_users_module, sys.modules.keys() - modules - {"__mp_main__"}))
    ):
        return Obstacle(entry, Harm.USELESS, f"imports your own module {own[0]}")
    if _core.holds_cuda_context() or _has_jax_computed():
        return Obstacle(entry, Harm.HOLDS_DEVICE, "takes a device")
    if _core.has_started_cuda():
        return Obstacle(entry, Harm.NO_FORKS, "starts the CUDA driver")
    if seeded:
        return Obstacle(entry, Harm.NO_FORKS, f"seeds the generator of {seeded[0]}")
    if _threads() - threads and _threads_after_a_fork() - threads:
        return Obstacle(entry, Harm.NO_FORKS, "starts a thread")
    if _open_files() - files and (opened := _files_after_collection() - files):
        return Obstacle(entry, Harm.NO_FORKS, f"keeps {min(opened)[1]} open")
    if _shared_memory() - shared_memory or any(map(_is_state_on_disk, temporary_paths)):
        gc.collect()
        if _shared_memory() - shared_memory:
            return Obstacle(entry, Harm.NO_FORKS, "keeps a lock or memory that forks would share")
        if any(map(_is_state_on_disk, temporary_paths)):
            return Obstacle(entry, Harm.NO_FORKS, "keeps a temporary file or folder that forks would share")
    return None


@contextlib.contextmanager
def _watched_temporary_paths() -> Iterator[list[str]]:
    """Gives a list, which collects the files and folders that `tempfile` makes in the block."""
    lists = _lists_for_temporary_paths()
    lists.append(made := list[str]())
    try:
        yield made
    finally:
        lists.pop()


@functools.cache
def _lists_for_temporary_paths() -> list[list[str]]:
    """An audit hook cannot be removed, so one hook serves all imports."""
    lists: list[list[str]] = []

    def note(path: str | bytes) -> None:
        for made in lists:
            made.append(os.fsdecode(path))

    _core.watch_temporary_paths(note)
    return lists


def _is_state_on_disk(path: str) -> bool:
    return os.path.lexists(path) and not (
        path in sys.path and any(is_folder_of_code(found) and found.name == path for found in gc.get_objects())
    )


def is_folder_of_code(value: Any) -> bool:
    """Whether this is a temporary folder for generated modules, as torch has. Forks share it, and none removes it."""
    return type(value) is tempfile.TemporaryDirectory and vars(value).get("name") in sys.path


def _shared_memory() -> set[str]:
    """The mappings through which a write by one fork would reach the others. A `multiprocessing` lock is one."""
    with open("/proc/self/maps", errors="replace") as lines:
        return {line for line in lines if " rw-s " in line and not any(name in line for name in _HARMLESS_FILES)}


@contextlib.contextmanager
def _watched_variables(of_one_run: Collection[str], was_read: list[str]) -> Iterator[None]:
    """Ends an import that reads a variable which only the forks will have, before it can wait for peers."""
    kind: Any = type(os.environ)
    original, had_own_choice = kind.__getitem__, _ASK_NVML in os.environ

    def read(variables: Any, name: Any) -> Any:
        if name in of_one_run:
            was_read.append(name)
            raise _ReadOfOneRun
        return original(variables, name)

    os.environ.setdefault(_ASK_NVML, "1")
    kind.__getitem__ = read
    try:
        yield
    finally:
        kind.__getitem__ = original
        if not had_own_choice:
            os.environ.pop(_ASK_NVML, None)


def _has_jax_computed() -> bool:
    """Once JAX has computed, it holds any TPU, and can no longer join other ranks."""
    if "jax" not in sys.modules:
        return False
    from ...transfer.frameworks.jax import has_computed

    return has_computed()


def _threads() -> set[str]:
    found = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            if not Path(f"/proc/self/task/{thread}/comm").read_text().startswith(_HARMLESS_THREADS):
                found.add(thread)
    return found


def _threads_after_a_fork() -> set[str]:
    """OpenBLAS ends its threads before a fork, and starts new ones when it next needs them."""
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return _threads()


def _open_files() -> set[tuple[str, str]]:
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not (target := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(_HARMLESS_FILES):
                found.add((descriptor, target))
    return found


def _files_after_collection() -> set[tuple[str, str]]:
    gc.collect()
    return _open_files()
