"""Runs one import in a template, and says whether forks of the template are still as good as cold ranks."""

from __future__ import annotations

import contextlib
import enum
import gc
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ... import _core
from ...common import import_entries
from ...common.installed import is_users_module
from ...transfer.garbage import collection_paused
from . import random_streams

# pyarrow's allocator starts this thread, and handles a fork itself.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
# NVML keeps the driver's files open, and works in a fork. CUDA itself is asked whether it has started.
_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidia")
# With this variable, `torch.cuda.is_available()` asks NVML and leaves CUDA alone.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Harm(enum.IntEnum):
    NO_FORKS = 1
    """The process can still become one rank."""
    HOLDS_DEVICE = 2
    """The process can become one rank, and must not wait for a cell."""
    USELESS = 3
    """A rank has to run the import itself."""


class Obstacle(NamedTuple):
    entry: str
    harm: Harm
    reason: str

    def describe(self) -> str:
        module, _, name = self.entry.partition(":")
        statement = f"from {module} import {name}" if name else f"import {module}"
        return f"`{statement}` {self.reason}, so each rank runs that import and the later ones itself."


class _ReadOfOneRun(BaseException):
    pass


def run(entry: str, variables_of_one_run: Collection[str]) -> Obstacle | None:
    modules, threads, files = set(sys.modules), _threads(), _open_files()
    was_read: list[str] = []
    try:
        with (
            collection_paused(),
            _watched_variables(variables_of_one_run, was_read),
            random_streams.watched() as seeded,
        ):
            import_entries.run(entry)
    except BaseException as error:
        # The cell will meet the same error, and report it with its own line.
        if not was_read:
            return Obstacle(entry, Harm.USELESS, f"raises {type(error).__name__}")
    if was_read:
        return Obstacle(entry, Harm.USELESS, f"reads {was_read[0]}")
    if own := sorted(filter(is_users_module, sys.modules.keys() - modules - {"__mp_main__"})):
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
    return None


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
