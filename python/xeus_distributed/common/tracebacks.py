"""A rank's traceback as the cell shows it: the user's lines stand out, and the libraries' frames are folded."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from traceback import FrameSummary
from typing import NamedTuple

from .installed import PACKAGE_FOLDER, is_installed_file

_FRAME = re.compile(r'(?P<indent> +(?:\| +)?)(?:File "(?P<file>.*)"|Cell(?: In\[\d+\])?), line \d+')
_START = re.compile(r"^\[(?:rank|trial)s? [\d, -]+\] ", re.MULTILINE)


class _TracebackPart(NamedTuple):
    """A frame with its source lines, or one line of anything else."""

    lines: list[str]
    frame: re.Match[str] | None

    @property
    def is_of_library(self) -> bool:
        file = (self.frame and self.frame["file"]) or ""
        return is_installed_file(file) or file.startswith("<frozen")


def without_launcher(frames: list[FrameSummary]) -> list[FrameSummary]:
    """Leaves out this package's frames, and those of the decorators around its functions."""
    is_ours = [frame.filename.startswith(PACKAGE_FOLDER + os.sep) for frame in frames]
    return [
        frame
        for frame, ours, calls_ours in itertools.zip_longest(frames, is_ours, is_ours[1:])
        if not ours and not (calls_ours and frame.filename == contextlib.__file__)
    ]


def render(name: str, headline: str, details: str) -> list[str]:
    """What IPython shows in place of a traceback through the launcher."""
    # The message may hold a traceback too, as that of a DataLoader's worker does.
    first, *rest = headline.split("\n", 1)
    error = "\n".join([f"\x1b[31m{name}\x1b[0m: {first}", *_shown("".join(rest))])
    return [*_shown(_without_error(details, headline)), error]


def _shown(text: str) -> list[str]:
    lines: list[str] = []
    runs = [list(run) for _, run in itertools.groupby(_parts_of(text), lambda part: part.is_of_library)]
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run[0].is_of_library:
            lines += _folded(run, has_raised=following is None or following[0].frame is None)
        else:
            lines += (line for part in run for line in _coloured(part))
    return lines


def _without_error(details: str, headline: str) -> str:
    """Takes the error's line out of a single traceback, since the headline has it. Several tracebacks keep theirs."""
    error = f"\n{headline.partition(' failed: ')[2]}\n"
    before, found, after = details.rpartition(error)
    return f"{before}\n{after}" if found and error.strip() and len(_START.findall(details)) == 1 else details


def _parts_of(details: str) -> list[_TracebackPart]:
    parts: list[_TracebackPart] = []
    for line in details.splitlines():
        frame, above = _FRAME.match(line), parts[-1].frame if parts else None
        if frame is None and above is not None and line.startswith(f"{above['indent']}  "):
            parts[-1].lines.append(line)
        else:
            parts.append(_TracebackPart([line], frame))
    return parts


def _folded(run: list[_TracebackPart], has_raised: bool) -> list[str]:
    hidden = run[:-1] if has_raised else run
    if len(hidden) < 2:
        return [line for part in run for line in part.lines]
    frames = [part.frame for part in hidden if part.frame is not None]
    packages = dict.fromkeys((re.findall(r"-packages/(\w+)", frame["file"]) or ["Python"])[-1] for frame in frames)
    fold = f"{frames[0]['indent']}\x1b[2m… {len(hidden)} frames in {', '.join(packages)}\x1b[0m"
    return [fold, *(run[-1].lines if has_raised else ())]


def _coloured(part: _TracebackPart) -> Iterator[str]:
    first, *rest = part.lines
    if part.frame is not None:
        yield f"\x1b[32m{first}\x1b[0m"
        yield from (f"\x1b[1m{line}\x1b[0m" for line in rest[:1])
        yield from rest[1:]
    else:
        yield first
