"""`accelerate=`: the options that stand for one of accelerate's configurations."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from IPython.core.error import UsageError

from ... import _core
from ...common import notices

_READER = Path(__file__).with_name("accelerate_reader.py")
_LARGEST_FILE = 1 << 20
_USERS_OF_ACCELERATE = ("accelerate", "transformers", "trl", "sentence_transformers")


class _Launch(TypedDict):
    """What `accelerate_reader.py` prints."""

    processes: int
    machines: int
    gpus: str
    variables: dict[str, str]


class AccelerateConfigs:
    """Turns `accelerate=` into options and variables. It keeps the last file's reading, which is slow."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._last_read: tuple[object, _Launch] | None = None
        self._has_mentioned_default = False

    def apply_to(self, options: _core.Options, cell: str) -> _core.Options:
        """The cell's own options and the configured defaults win over the file."""
        if not options.accelerate:
            self._mention_default(options, cell)
            return options
        path = _default_file() if options.accelerate == "default" else Path(options.accelerate)
        launch = self._read(path, f"accelerate={options.accelerate}")
        machines, shown = launch["machines"], dict(options.shown)
        if machines > 1 and options.nodes is None and "nprocs" not in shown:
            raise UsageError(f"{path} is for {machines} machines; say where they are, with hosts=, nodes= or ray=")
        fallbacks = [("env", f"{name}={value}") for name, value in launch["variables"].items()]
        if launch["processes"] > 0:
            fallbacks.append(("nprocs", str(max(launch["processes"] // machines, 1))))
        if launch["gpus"]:
            fallbacks.append(("gpus", launch["gpus"]))
        return options.with_fallbacks(fallbacks)

    def _read(self, path: Path, option: str) -> _Launch:
        """Another process reads the file, since accelerate's own reading may start CUDA."""
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{option}: {path} is no configuration file; `accelerate config` writes one")
        try:
            key = path.read_bytes(), dict(os.environ), os.getcwd()
        except OSError as error:
            raise UsageError(f"{option}: cannot read {path}: {error.strerror}") from None
        if self._last_read is None or self._last_read[0] != key:
            command = [sys.executable, "-P", str(_READER), os.path.abspath(path)]
            reader = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if reader.returncode != 0:
                raise UsageError(f"{option}: {_core.printable(reader.stdout.strip()[-500:])}")
            self._last_read = key, json.loads(reader.stdout.splitlines()[-1])
        return self._last_read[1]

    def _mention_default(self, options: _core.Options, cell: str) -> None:
        if (
            self._has_mentioned_default
            or options.into
            or not (words := re.findall(r"\b(?:Accelerator|\w*Trainer)\b", cell))
        ):
            return
        modules = {str(getattr(self._values.get(word), "__module__", "")).partition(".")[0] for word in words}
        uses_it = any(package in modules or re.search(rf"\b{package}\b", cell) for package in _USERS_OF_ACCELERATE)
        if uses_it and "accelerate" not in dict(options.shown) and (path := _default_file()).is_file():
            self._has_mentioned_default = True
            notices.say(
                f"`accelerate launch` would use {path}, and this cell does not. To use it, add accelerate=default"
            )


def _default_file() -> Path:
    """Where accelerate keeps its default configuration. Asking accelerate itself would import torch."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return Path(
        os.path.expanduser(os.environ.get("HF_HOME", f"{caches}/huggingface")), "accelerate/default_config.yaml"
    )
