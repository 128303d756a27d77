"""The notebook's directory and sys.path, as far as they mean something on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable

from .. import _core
from .manifest import NODE_PYTHON, NOTEBOOK, OF_ONE_MACHINE, NotebookPlace

_notebook: NotebookPlace | None = json.loads(os.environ.pop(NOTEBOOK, "null"))
_own_path = list(sys.path)
_given_path: list[str] = []
HAS_OWN_INSTALLATION = _notebook is not None and NODE_PYTHON in os.environ
MODULES_FOLDER = os.path.join(os.environ.get("XEUS_DISTRIBUTED_FOLDER", ""), "modules")
"""The folder with the user's modules that this node was sent. It is deleted with the job."""
SNAPSHOT = "" if _notebook is None else os.path.join(os.environ.get("XEUS_DISTRIBUTED_FOLDER", ""), "snapshot")
"""The file where the survey writes the notebook's version of the user's modules."""


def start_in_directory() -> None:
    if _notebook is not None:
        enter(_notebook["directory"])


def fill_in_home(changed_variables: Iterable[str]) -> None:
    """The notebook leaves `~/` in `args=` and `env=` to a node whose home may be elsewhere."""
    if _notebook is not None and HAS_OWN_INSTALLATION:
        sys.argv[1:] = [os.fsdecode(_core.text_with_home(os.fsencode(argument))) for argument in sys.argv[1:]]
        for name in os.environb.keys() & map(os.fsencode, [*_notebook["given_variables"], *changed_variables]):
            os.environb[name] = _core.text_with_home(os.environb[name])


def enter(directory: str) -> bool:
    """Returns whether the directory exists. Otherwise a node enters the home folder, where files outlast the job."""
    try:
        os.chdir(directory)
    except OSError:
        if _notebook is None:
            raise
        with contextlib.suppress(OSError):
            os.chdir(os.path.expanduser("~"))
        return False
    return True


def keeps_own_value(variable: str) -> bool:
    return HAS_OWN_INSTALLATION and OF_ONE_MACHINE.fullmatch(variable) is not None


def prefer_copy_of(module: str) -> None:
    """Makes a reload find the sent copy. The module's package may be from a node's folder, which lacks the edit."""
    parent = module.rpartition(".")[0]
    folder = os.path.join(MODULES_FOLDER, *parent.split("."))
    if _notebook is not None and parent in sys.modules and os.path.isdir(folder):
        sys.modules[parent].__path__ = list(dict.fromkeys([folder, *sys.modules[parent].__path__]))


def directory_here(directory: str) -> str:
    return directory if _notebook is None or os.path.isdir(directory) else os.getcwd()


def is_on_other_machine() -> bool:
    return _notebook is not None


def use_path(of_notebook: list[str]) -> None:
    sys.path[:] = _given_path[:] = path_here(of_notebook)


def given_path(directory: str) -> list[str]:
    """Where the notebook finds modules too. `directory` is the notebook's, which a rank may have left."""
    return [os.path.join(directory_here(directory), entry) for entry in _given_path]


def path_here(path: list[str]) -> list[str]:
    if _notebook is None:
        return path
    if not HAS_OWN_INSTALLATION:
        return [MODULES_FOLDER, *path]
    prefixes = tuple(os.path.join(prefix, "") for prefix in _notebook["prefixes"])
    # The entries of this Python take the place of those of the notebook's.
    entries = (folder for entry in path for folder in (_own_path if entry.startswith(prefixes) else [entry]))
    return [MODULES_FOLDER, *dict.fromkeys(entries)]
