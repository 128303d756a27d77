"""A kernelspec that works from a Jupyter server in another environment, with this one not activated."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path

NAME = "xdistributed"


def write(folder: Path) -> None:
    installed = Path(sys.prefix, "share", "jupyter", "kernels", NAME)
    folder.mkdir(parents=True, exist_ok=True)
    if (installed / "kernel.json").exists():
        if folder.resolve() == installed.resolve():
            return
        shutil.copytree(installed, folder, dirs_exist_ok=True)
        spec = json.loads((installed / "kernel.json").read_text())
    else:
        # The wheel has no kernel of its own, so ipykernel starts with the extension loaded.
        command = [sys.executable, "-m", "ipykernel_launcher", "--ext=xeus_distributed", "-f", "{connection_file}"]
        spec = {
            "display_name": "Python 3 (Distributed)",
            "argv": command,
            "language": "python",
            "metadata": {"debugger": True},
        }
    # The PATH makes `!pip` and `!torchrun` this environment's. Jupyter expands the `$`.
    programs = os.path.dirname(sys.executable).replace("$", "$$")
    spec["env"] = {"PATH": f"{programs}:${{PATH}}"}
    (folder / "kernel.json").write_text(json.dumps(spec, indent=2))


def register(prefix: Path | None) -> Path:
    if prefix is not None and not prefix.is_dir():
        raise RuntimeError(f"{prefix} is not a folder")
    # The folder follows Jupyter's own rule for Linux, since jupyter_core need not be installed here.
    shared = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    data = prefix / "share" / "jupyter" if prefix else Path(os.environ.get("JUPYTER_DATA_DIR") or shared / "jupyter")
    write(data / "kernels" / NAME)
    return data / "kernels" / NAME
