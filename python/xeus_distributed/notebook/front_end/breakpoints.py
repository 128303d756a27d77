"""The front end's breakpoints that a distributed cell can come to."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import _core
from ...common import notices
from ...common.installed import is_installed_file
from ...transfer.sources import Source
from ..text.body import Body

_source_maps: dict[str, dict[str, Any]] = {}
"""For each distributed cell that the front end has a file for: how a rank's debugger finds its code."""


def requests_for(
    shell: Any, options: _core.Options, body: Body, sent: Iterable[Source], is_remote: bool
) -> list[dict[str, Any]]:
    """The requests that set the breakpoints in a rank's debugger. If ranks cannot be debugged, the cell is told."""
    debugger: Any = getattr(shell, "rank_debugger", None)
    of_ipykernel = getattr(getattr(getattr(shell, "kernel", None), "debugger", None), "breakpoint_list", {})
    by_file = (
        of_ipykernel
        if debugger is None
        else {path: request["breakpoints"] for path, request in debugger.breakpoints.items()}
    )
    if not by_file:
        return []
    own_files = [path for path in by_file if _is_file_of_cell(path, body)]
    names = {os.path.basename(source.filename) for source in sent}
    is_reached = any(
        lines and (path in own_files or os.path.basename(path) in names or not _is_any_cell(path))
        for path, lines in by_file.items()
    )
    if why := _obstacle(debugger, options, is_remote):
        if is_reached:
            notices.say(
                f"this cell's breakpoints are ignored, since {why}. breakpoint() and debug=on work without them"
            )
        return []
    # A group may hold code from any cell, and has to hear of breakpoints that are gone.
    if not is_reached and not options.group:
        return []
    for path in own_files:
        place = {
            "line": 1,
            "endLine": body.text.count("\n") + 1,
            "runtimeSource": {"path": body.source.filename},
            "runtimeLine": 1,
        }
        _source_maps[path] = {"source": {"path": path}, "pydevdSourceMaps": [place]}
    return [
        *({"command": "setPydevdSourceMap", "arguments": source_map} for source_map in _source_maps.values()),
        *({"command": "setBreakpoints", "arguments": request} for request in debugger.breakpoints.values()),
    ]


def _obstacle(debugger: Any, options: _core.Options, is_remote: bool) -> str:
    if debugger is None:
        return "only the xdistributed kernel can debug ranks"
    if options.background or options.into:
        return "a background job has no debugger"
    return "other nodes do not have the cells' files" if is_remote else ""


def _is_any_cell(path: str) -> bool:
    """Whether the path is a cell's file. Other files are modules, which any cell may call."""
    return os.path.basename(path).removesuffix(".py").isdigit() and not is_installed_file(path)


def _is_file_of_cell(path: str, body: Body) -> bool:
    try:
        text = Path(path).read_text(errors="replace") if _is_any_cell(path) else ""
    except OSError:
        return False
    return text.strip().endswith(body.typed.strip()) and text.strip().count("\n") <= body.text.strip().count("\n")
