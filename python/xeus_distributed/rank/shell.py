"""IPython's magics and `!` in a rank. Only a cell that uses them imports this."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from typing import Any

from IPython.core.builtin_trap import BuiltinTrap
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class _Shell(InteractiveShell):  # type: ignore[misc]
    """A shell that leaves no sign of itself, or libraries would take the rank for a notebook."""

    def init_prompts(self) -> None:
        pass

    def init_builtins(self) -> None:
        self.builtin_trap = BuiltinTrap(shell=self)

    def init_user_ns(self) -> None:
        self.user_ns.setdefault("_dh", [os.getcwd()])

    def init_deprecation_warnings(self) -> None:
        pass

    def init_virtualenv(self) -> None:
        pass

    def enable_matplotlib(self, gui: str | None = None) -> tuple[str, str]:
        """A rank's figures are always shown in the cell."""
        return "inline", "inline"

    def system(self, command: str) -> None:
        """Runs a `!` command without a terminal of its own, so that its output is the rank's."""
        filled = self.var_expand(command, depth=1)
        self.user_ns["_exit_code"] = subprocess.run(filled, shell=True, executable=os.environ.get("SHELL")).returncode


@functools.cache
def get(folder: str) -> Any:
    """The rank's shell. `folder` is private to the job, and takes the profile that IPython writes."""
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    profile = os.path.join(folder, f"ipython-{os.getpid()}")
    os.makedirs(profile, exist_ok=True)
    return _Shell(config=config, ipython_dir=profile, user_module=sys.modules["__main__"])
