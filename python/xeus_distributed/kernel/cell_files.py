"""The file names of plain cells. datasets, joblib and numba know a cell by ipykernel's form of name."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

from xeus_python_shell.compiler import XCachingCompiler

from ..common.import_hooks import when_imported


class Compiler(XCachingCompiler):  # type: ignore[misc]
    """Gives each plain cell a file name of ipykernel's form."""

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        """The debugger writes cells under xeus-python's own names, so those names are used while it runs."""
        name = super().get_code_name(raw_code, code, number)
        if "debugpy" in sys.modules or not os.path.isabs(name):
            return name
        folder, file = os.path.split(name)
        alias = os.path.join(os.path.dirname(folder), f"ipykernel_{os.getpid()}")
        if alias not in _aliases:
            _aliases.add(alias)
            when_imported("debugpy", lambda _: _link(alias, folder))
        return os.path.join(alias, file)


_aliases: set[str] = set()


def _link(alias: str, folder: str) -> None:
    """Links ipykernel's form of folder to the real one, so that breakpoints also stop functions defined earlier."""
    with contextlib.suppress(OSError):
        os.symlink(folder, alias)
        atexit.register(os.unlink, alias)
        # The debugger then reports the name that the front end knows as that cell's.
        if os.path.realpath(folder) == folder:
            os.environ["PYDEVD_RESOLVE_SYMLINKS"] = "1"
