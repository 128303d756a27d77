"""Answers an import's questions about the GPUs from a short-lived fork, so that the template need not start CUDA.

bitsandbytes asks for each GPU's capability as it is imported, and peft and transformers import it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ...common.import_hooks import when_imported

_importing: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def answered_by_a_fork() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        _importing.append(patches)
        patches.callback(_importing.pop)
        when_imported("torch", _patch)
        yield


def _patch(torch: Any) -> None:
    if not _importing or hasattr(torch.cuda.current_device, "__wrapped__"):
        return
    for name, answer in (("get_device_properties", _properties), ("current_device", lambda: _facts()["current"])):
        _importing[-1].callback(setattr, torch.cuda, name, original := getattr(torch.cuda, name))
        setattr(torch.cuda, name, _answering(original, answer))


def _answering(original: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `answer` only during a template's import, since a module may keep the function and call it in a rank."""

    @functools.wraps(original)
    def ask(*arguments: Any, **options: Any) -> Any:
        is_ours = _importing and not sys.modules["torch"].cuda.is_initialized() and _facts()
        return (answer if is_ours else original)(*arguments, **options)

    return ask


class _Properties(SimpleNamespace):
    """Stands in for torch's properties of a GPU, with the numbers and texts that the fork has read."""

    def __init__(self, index: int, known: dict[str, Any]) -> None:
        super().__init__(**known, _index=index)

    def __getattr__(self, name: str) -> Any:
        """Anything but a number or a text has to come from CUDA itself."""
        if name not in _facts()["others"]:
            raise AttributeError(name)
        (cuda := sys.modules["torch"].cuda).init()
        return getattr(cuda.get_device_properties(self._index), name)


def _properties(device: Any = None) -> _Properties:
    index = sys.modules["torch.cuda._utils"]._get_device_index(device, optional=True)
    if not 0 <= index < len(_facts()["gpus"]):
        raise AssertionError("Invalid device id")
    return _Properties(index, _facts()["gpus"][index])


@functools.cache
def _facts() -> dict[str, Any]:
    """Empty if CUDA does not start, so that the import meets that error itself."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _importing.clear()
            os.write(writing, json.dumps(_ask_cuda()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return dict(json.loads(answer or "{}"))


def _ask_cuda() -> dict[str, Any]:
    cuda = sys.modules["torch"].cuda
    gpus = [cuda.get_device_properties(index) for index in range(cuda.device_count())]
    names = [name for name in dir(gpus[0]) if not name.startswith("_")]
    plain = [name for name in names if isinstance(getattr(gpus[0], name), int | float | str)]
    return {
        "current": cuda.current_device(),
        "gpus": [{name: getattr(gpu, name) for name in plain} for gpu in gpus],
        "others": [name for name in names if name not in plain],
    }
