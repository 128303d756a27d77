"""The texts that name a loop's files. A folder that is named after the time has to be the first run's again."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

from . import slots
from .observation import Observation
from .slots import Path
from .walk import LOCALS, Finder, Scope

_SHORTEST = 4
Named = tuple[tuple[Path, slots.Step], str | pathlib.PurePath]
"""The path to a variable or a slot, with what it holds."""


def _in_variables(scope: Scope) -> list[Named]:
    """The lines below a loop may know its folder under a name that the loop does not use."""
    found: list[Named] = []
    namespaces = {scope.module, "__main__"}
    if scope.frame is not None:
        namespaces.add(LOCALS)
    for namespace in sorted(namespaces):
        variables = scope.variables(namespace).copy().items()
        found += (
            ((namespace, ("item", name)), value) for name, value in variables if _is_text(value) and name[:1] != "_"
        )
    return found


def _is_text(value: Any) -> bool:
    return (type(value) is str and len(value) < 4096) or issubclass(type(value), pathlib.PurePath)


def _in_objects(before: Observation) -> Iterator[Named]:
    for address, seen in before.seen.items():
        if issubclass(seen.cls, set | tuple) or address in before.bystanders:
            continue
        marks = seen.marks.items()
        yield from (((seen.path, step), mark[1]) for step, mark in marks if type(mark) is tuple and _is_text(mark[1]))


def among(scope: Scope, before: Observation, files: Iterable[str]) -> list[Named]:
    """The variables and slots whose text is part of a file's path, which the point stores in any case.

    `files` are paths from the working directory, or absolute ones.
    """
    names, folder = "\0".join(files), os.getcwd()

    def is_part(text: str) -> bool:
        part = os.path.normpath(text).removeprefix(folder + os.sep)
        return len(part) >= _SHORTEST and part in names and not (folder + os.sep).startswith(part + os.sep)

    return [
        (path, text) for path, text in (*_in_variables(scope), *_in_objects(before)) if names and is_part(str(text))
    ]


def put_back(scope: Scope, named: list[Named], first_folder: str) -> dict[str, str]:
    """Returns the first run's texts by this one's. What has been written into a new folder so far goes along."""
    finder, replaced = Finder(scope), {}
    for path, text in named:
        if str(text).startswith(first_folder + os.sep):
            text = type(text)(os.getcwd() + str(text).removeprefix(first_folder))
        holder, step = path
        # Only some sessions have a variable that the loop does not use.
        with contextlib.suppress(LookupError):
            if (now := finder.follow(path)) == text or not _is_text(now):
                continue
            replaced[str(now)] = str(text)
            if os.path.isdir(now) and not os.path.exists(text):
                shutil.copytree(now, text)
            if isinstance(holder, str):
                scope.variables(holder)[step[1]] = text
            else:
                owner = finder.follow(holder)
                order = [slot for slot in slots.of(owner) if slots.is_content(slot)] if step[0] == "at" else None
                slots.assign(owner, {step: text}, [], order)
    return replaced
